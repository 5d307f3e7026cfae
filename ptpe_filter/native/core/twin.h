/* Linearise in float for a filter that runs in double, at the steps where the noise hides the difference.
 *
 * Beside noise of variance q, a random error e in each step's mean moves the filter by e / sqrt(q) standard deviations.
 * One that stays the same for n steps moves it sqrt(n) times as far. A state of variance v remembers about v / q steps.
 * A hidden state has no noise of its own, and is judged by its variance.
 */

#define TOLERANCE R(5e-4)     /* of e / sqrt(q) */
#define DRIFT R(0.01)         /* of that, times sqrt(v / q) */
#define WIDEST R(1e-3)        /* the share of the noise that the rounding of an output's variance may be */
#define WIDEST_HIDDEN R(1e3)  /* the largest variance of a hidden value */
#define LEAST_NOISE R(1e-16)  /* what is far smaller than this would underflow */
#define OMEGA_JITTER R(4e-6)  /* the share of its diagonal that keeps a rounded Omega positive semi-definite */
#define HIDDEN_JITTER R(2e-7) /* the share of a hidden value's variance that float cannot tell from independent noise */

typedef struct {
    linearisation l;
    matrix errors;
    real *known;
    order_space orders;
} twin;

/* Nothing says what a hidden state's errors may be, so its orders all count. */
INLINE int may_leave_orders(const ptpe_function *f) {
    return f->monomial_degree && f->unit_sources && f->own_size == f->output_size && !has_cells(f);
}

static void carve_twin(twin *t, arena *a, const ptpe_function *f) {
    carve_linearisation(&t->l, a, f, 0);
    t->errors = carve_matrix(a, ERROR_ROWS, f->slots), t->known = carve_reals(a, 1, (size_t)f->known_size);
    if (may_leave_orders(f)) t->orders = carve_order_space(a, f);
}

static size_t twin_work(const ptpe_function *f) {
    arena a = {NULL, 0};
    twin t;
    carve_twin(&t, &a, f);
    return a.used;
}

/* These two take a vector of doubles at a time, and so run on to the end of the last one. */
static void round_rows(matrix to, const double *source, ptrdiff_t stride, int rows, int columns) {
    for (int row = 0; row < rows; row++, source += stride, to.at += to.stride) {
        for (int i = 0; i < columns; i += LANES / 2) {
            for (int k = 0; k < LANES / 2; k++) (to.at + i)[k] = R((source + i)[k]);
        }
    }
}

static void widen_rows(double *to, ptrdiff_t stride, matrix source, int rows, int columns) {
    for (int row = 0; row < rows; row++, to += stride, source.at += source.stride) {
        for (int i = 0; i < columns; i += LANES / 2) {
            for (int k = 0; k < LANES / 2; k++) (to + i)[k] = (source.at + i)[k];
        }
    }
}

/* Whether the noise of own output o hides a rounding of this variance. That of a missing reading is infinite. */
INLINE int hides_rounding_of(const linearisation *l, int o, real variance) {
    return EPSILON * variance <= WIDEST * l->independence * l->noise[o] && 0 * variance == 0;
}

/* For each output, the variance of its rounding error and that of its linear part. They replace its two errors. */
INLINE real *error_variances(const twin *t) { return t->errors.at + t->l.sweep.f->output; }
INLINE real *linear_variances(const twin *t) { return error_variances(t) + t->errors.stride; }

/* Whether the forward sweep was precise enough. NaN never is. */
static int is_precise(const twin *t) {
    const linearisation *l = &t->l;
    const int m = l->sweep.f->output_size, own = l->sweep.f->own_size;
    real *errors = error_variances(t), *variances = linear_variances(t);
    carry_errors(t->errors, &l->sweep);
    EACH_VECTOR(i, m) {
        const vec squares = column_squares(from(t->errors, 0, l->sweep.f->output + i), ERROR_ROWS);
        store(errors + i, EPSILON * EPSILON / ERROR_ROWS * squares);
        store(variances + i, column_squares(from(l->output, 1, i), l->sweep.latent));
    }
    int precise = 1;
    for (int o = 0; o < own; o++) {
        const real noise = l->independence * l->noise[o], share = errors[o] / noise;
        precise &= share <= TOLERANCE * TOLERANCE && share * variances[o] <= DRIFT * DRIFT * noise;
        precise &= hides_rounding_of(l, o, variances[o]);
    }
    const real typical = mean_of(variances + own, m - own);
    for (int o = own; o < m; o++) {
        precise &= (errors[o] < TOLERANCE * TOLERANCE * (variances[o] + typical)) & (variances[o] < WIDEST_HIDDEN);
    }
    return precise;
}

/* Count rounding as noise. That keeps the new covariance regular, and so quick to factor. */
static void add_jitter(const twin *t) {
    const ptpe_function *f = t->l.sweep.f;
    for (int o = 0; o < f->output_size; o++) {
        real *variance = ROW(t->l.omega, o) + o;
        *variance *= 1 + OMEGA_JITTER;
        if (o >= f->own_size) *variance += HIDDEN_JITTER * linear_variances(t)[o] + error_variances(t)[o];
    }
}

static void find_twin_omega(const twin *t, int keeps_orders) {
    const linearisation *l = &t->l;
    const sweep *s = &l->sweep;
    sweep_backward(s, 0);
    const int order = may_leave_orders(s->f) && !keeps_orders ? highest_correlated(l, &t->orders) : s->top;
    if (order < s->top && order <= s->f->monomial_degree) {
        sum_monomials(l->omega, s, &l->residual.monomials, t->orders.lone, order);
    } else {
        residual_covariance(l->omega, s, &l->residual);
    }
}

static int has_precise_omega(const linearisation *l) {
    int precise = 1;
    for (int o = 0; o < l->sweep.f->output_size; o++) {
        const real variance = ROW(l->omega, o)[o];
        precise &= o < l->sweep.f->own_size ? hides_rounding_of(l, o, variance) : 0 * variance == 0;
    }
    return precise;
}

static int linearise_twin(const ptpe_function *f, const ptpe_twin_call *call, void *work) {
    const int m = f->output_size;
    arena a = {(char *)work, 0};
    twin t;
    linearisation *l = &t.l;
    carve_twin(&t, &a, f);
    for (int o = 0; o < f->own_size; o++) {
        l->noise[o] = R(call->noise[o]); /* if it overflows, the self-check would take the reading for missing */
        if (!(l->noise[o] >= LEAST_NOISE) || isinf(l->noise[o]) != isinf(call->noise[o])) return 0;
    }
    for (int i = 0; i < f->known_size; i++) t.known[i] = R(call->known[i]);
    l->sweep.known = t.known, l->independence = R(call->independence);
    round_rows(l->input, call->input, call->stride, 1 + f->latent, f->input_size);
    clear_padding(&l->sweep), sweep_forward(&l->sweep);
    if (!is_precise(&t)) return 0;
    find_twin_omega(&t, call->keeps_orders);
    if (!has_precise_omega(l)) return 0;
    if (f->probes && doubt(l) > 0) return 0; /* the regression on points needs more digits than float has */
    add_jitter(&t);
    widen_rows(call->output, call->stride, l->output, 1 + f->latent, m);
    widen_rows(call->omega, call->omega_stride, l->omega, m, m);
    return 1;
}
