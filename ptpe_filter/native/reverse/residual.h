/* From the gradient against Omega = T (R + diag(lone)) T' to those against T and the sources, which it adds to.
 *
 * With W = Omega~ T, the gradient against R is T' W, and that against T is 2 W (R + diag(lone)). As in the forward
 * direction, R is taken pair by pair or by monomials, and is never stored.
 */

#define STRIP (4 * LANES) /* sources that are taken together */
#define PAIR_CHUNK 32     /* rows of R at a time */

typedef struct {
    matrix weighted;        /* W times 2 */
    matrix rho, pair_grads; /* a tile of the correlations, and of the gradient against R */
    matrix derivatives;     /* see `find_derivatives` */
    matrix monomials;       /* of a strip, up to one degree below the highest */
    matrix slopes;          /* (latent * outputs, strip): the derivatives of one degree, at each source's direction */
} residual_gradient;

/* Of all degrees from 1 up to this one. */
INLINE int monomials_up_to(int variables, int degree) { return monomial_count(variables + 1, degree) - 1; }

static void carve_residual_gradient(residual_gradient *r, arena *a, const ptpe_function *f) {
    const int lower = is_by_monomials(f) ? monomials_up_to(f->latent, f->monomial_degree - 1) : 0;
    const int derivatives = lower ? f->latent * f->output_size : 0;
    r->weighted = carve_matrix(a, f->output_size, f->sources);
    r->rho = carve_matrix(a, PAIR_CHUNK, STRIP), r->pair_grads = carve_matrix(a, PAIR_CHUNK, STRIP);
    r->derivatives = carve_matrix(a, lower, derivatives + LANES), r->monomials = carve_matrix(a, lower, STRIP);
    r->slopes = carve_matrix(a, derivatives, STRIP);
}

/* For sources `first` to `first + count` against a vector of those from `i` on, at column `at` of the tiles: add to the
 * latter's orders, turn `rho` into R, and turn twice the gradient against R into twice that against rho. */
INLINE void reverse_pair_tile(const sweep_gradient *g, const residual_gradient *r, int first, int count, int i, int at,
                              const int orders) {
    const sweep *s = g->s;
    vec own[MOST_TERMS], sums[MOST_TERMS];
    UNROLL for (int k = 0; k < orders; k++) own[k] = load(ROW(s->orders, k) + i), sums[k] = ZERO;
    for (int j = 0; j < count; j++) {
        const vec rho = load(ROW(r->rho, j) + at), grad = load(ROW(r->pair_grads, j) + at), weight = grad * rho;
        vec power = ONE, series = ZERO, slope = ZERO;
        UNROLL for (int k = 0; k < orders; k++) {
            power *= rho;
            const vec other = ROW(s->orders, k)[first + j] * power, term = own[k] * other;
            sums[k] += weight * other, series += term, slope += R(k + 2) * term;
        }
        store(ROW(r->rho, j) + at, series * rho), store(ROW(r->pair_grads, j) + at, grad * slope);
    }
    UNROLL for (int k = 0; k < orders; k++) add_at(ROW(g->orders, k) + i, sums[k], LANES);
}

/* The pairs of `width` sources from `i` on with `count` from `first` on. Each lot is all units or all products. */
static void reverse_pair_block(const sweep_gradient *g, const residual_gradient *r, int i, int width, int first,
                               int count) {
    const sweep *s = g->s;
    const int m = s->f->output_size, orders = larger(i, first) < s->f->unit_sources ? s->top - 1 : 1;
    multiply(r->rho, transposed(from(s->directions, 0, first)), from(s->directions, 0, i), count, s->latent, width, 0);
    multiply(r->pair_grads, transposed(from(s->slopes, 0, first)), from(r->weighted, 0, i), count, m, width, 0);
    EACH_VECTOR(at, width) {
        if (orders == 1) reverse_pair_tile(g, r, first, count, i + at, at, 1);
        else if (orders == USUAL_TOP - 1) reverse_pair_tile(g, r, first, count, i + at, at, USUAL_TOP - 1);
        else reverse_pair_tile(g, r, first, count, i + at, at, orders);
    }
    multiply(from(g->slopes, 0, i), as_is(from(r->weighted, 0, first)), r->rho, m, count, width, 1);
    multiply(from(g->directions, 0, i), as_is(from(s->directions, 0, first)), r->pair_grads, s->latent, count, width,
             1);
    if (!g->axes) return;
    const view axes = as_is(from(g->axis_directions, 0, first));
    multiply(from(g->directions, s->latent, i), axes, r->pair_grads, g->axes, count, width, 1);
}

/* How many sources from number i on can be taken together, up to `most`. */
INLINE int alike_sources(const ptpe_function *f, int i, int most) {
    return smaller(most, (i < f->unit_sources ? f->unit_sources : f->sources) - i);
}

static void reverse_pairs(const sweep_gradient *g, const residual_gradient *r) {
    const ptpe_function *f = g->s->f;
    for (int i = 0, width; i < f->sources; i += width) {
        width = alike_sources(f, i, STRIP);
        for (int first = 0, count; first < f->sources; first += count) {
            reverse_pair_block(g, r, i, width, first, count = alike_sources(f, first, PAIR_CHUNK));
        }
    }
}

/* Omega is the sum of ways p p' over the monomials, so p~ = 2 ways Omega~ p. The loss therefore moves with a source as
 * T' u(d) a_k does, where u is the sum of p~ times its monomial over those of degree k.
 *
 * This fills `derivatives` with the coefficients of du/dd: for each monomial of degree k - 1, the outputs for each
 * variable in turn. After the factors, `indices` has the number of each such monomial's product with each variable. */
static void find_derivatives(const sweep *s, const monomial_space *w, matrix derivatives, matrix omega_grad) {
    const ptpe_function *f = s->f;
    const int m = f->output_size, r = s->latent;
    const int32_t *factors = f->indices + f->monomial_factors;
    const int32_t *raised = factors + 2 * (monomials_up_to(r, f->monomial_degree) - r);
    store_monomials(s, w->stored, f->monomial_degree);
    for (int degree = 2; degree <= f->monomial_degree; degree++) {
        const int count = degree == 2 ? f->sources : f->unit_sources, first = monomials_up_to(r, degree - 1);
        const int rows = monomial_count(r, degree);
        scale_rows(w->weighted, s->slopes, ROW(s->orders, degree - 2), m, count);
        project(w, factors + 2 * (first - r), count, rows, m);
        multiply(w->scaled_sums, as_is(w->sums), omega_grad, rows, m, m, 0);
        for (int p = monomials_up_to(r, degree - 2); p < first; p++) {
            /* A product's ways, times a variable's power in it, are its degree times the ways without that variable. */
            const real scale = R(4 * degree) * (p < r ? R(0.5) : s->constants[f->monomial_ways + p - r]);
            for (int c = 0; c < r; c++) { /* each overwrites what the one before ran on into */
                const real *sum = ROW(w->scaled_sums, raised[p * r + c] - first);
                EACH_VECTOR(i, m) store(ROW(derivatives, p) + c * m + i, scale * load(sum + i));
            }
        }
    }
}

/* For `width` sources from number `first` on. A polynomial u of degree k is d' du/dd / k. */
static void reverse_monomial_strip(const sweep_gradient *g, const residual_gradient *r, int first, int width) {
    const sweep *s = g->s;
    const ptpe_function *f = s->f;
    const int m = f->output_size, latent = s->latent, top = first < f->unit_sources ? f->monomial_degree : 2;
    const int32_t *factors = f->indices + f->monomial_factors;
    const matrix monomials = r->monomials;
    copy_matrix(monomials, from(s->directions, 0, first), latent, width);
    for (int p = latent, end = monomials_up_to(latent, top - 1); p < end; p++, factors += 2) {
        const real *left = ROW(monomials, factors[0]), *right = ROW(monomials, factors[1]);
        EACH_VECTOR(i, width) store(ROW(monomials, p) + i, load(left + i) * load(right + i));
    }
    for (int degree = 2, done = 0; degree <= top; degree++) {
        const int rows = monomial_count(latent, degree - 1);
        multiply(r->slopes, transposed(from(r->derivatives, done, 0)), from(monomials, done, 0), latent * m, rows,
                 width, 0);
        done += rows;
        EACH_VECTOR(i, width) {
            const matrix slopes = from(s->slopes, 0, first + i);
            const vec a = load(ROW(s->orders, degree - 2) + first + i);
            vec on_order = ZERO;
            for (int c = 0; c < latent; c++) {
                const vec on_direction = column_dots(slopes, from(r->slopes, c * m, i), m);
                add_at(ROW(g->directions, c) + first + i, a * on_direction, LANES);
                on_order += on_direction * load(ROW(monomials, c) + i);
            }
            add_at(ROW(g->orders, degree - 2) + first + i, on_order * (1 / R(degree)), LANES);
            for (int o = 0; o < m; o++) {
                const matrix derivatives = {ROW(r->slopes, o) + i, m * r->slopes.stride};
                const vec value = column_dots(from(monomials, 0, i), derivatives, latent) * (1 / R(degree));
                add_at(ROW(g->slopes, o) + first + i, a * value, LANES);
            }
        }
    }
}

/* Monomials are of the latent variables alone, so a sweep with axes goes by pairs. */
static void reverse_residual(const sweep_gradient *g, const residual_gradient *r, const residual_space *forward,
                             matrix omega_grad) {
    const sweep *s = g->s;
    const ptpe_function *f = s->f;
    const int m = f->output_size;
    multiply(r->weighted, as_is(omega_grad), s->slopes, m, m, f->sources, 0);
    EACH_VECTOR(i, f->sources) {
        const matrix weighted = from(r->weighted, 0, i);
        add_at(g->lone + i, column_dots(from(s->slopes, 0, i), weighted, m), LANES);
        scale_gains(weighted, weighted, splat(2), m, LANES);
        for (int o = 0; o < m; o++) add_at(ROW(g->slopes, o) + i, load(s->lone + i) * load(ROW(weighted, o)), LANES);
    }
    if (g->axes || !is_by_monomials(f)) {
        reverse_pairs(g, r);
        return;
    }
    find_derivatives(s, &forward->monomials, r->derivatives, omega_grad);
    for (int i = 0, width; i < f->sources; i += width) {
        reverse_monomial_strip(g, r, i, width = alike_sources(f, i, STRIP));
    }
}
