/* Every method gives the same thing: f(m + B xi) = mean + G xi + e, with e ~ N(0, Omega). */

#define POINT_ROWS 18 /* points that run together */

typedef struct {
    matrix input;  /* (1 + latent, inputs): the mean, then the columns of B. The caller fills it. */
    matrix output; /* (1 + latent, outputs): the mean, then the columns of G */
    matrix omega;
    matrix jacobian; /* (inputs + known inputs, outputs): the transpose of J, then the slopes against known inputs */
    int has_omega;
    sweep sweep;
    residual_space residual;
    matrix changes; /* by points: each one's output */
} linearisation;

static void carve_linearisation(linearisation *l, arena *a, const ptpe_function *f, int with_jacobian) {
    const int m = f->output_size, r = f->latent, expands = f->order && f->sources && !f->point_count;
    const int sweeps = !f->point_count || with_jacobian;
    sweep *s = &l->sweep;
    s->f = f, s->constants = (const real *)f->constants, s->latent = r, s->top = f->order + 2;
    s->values = carve_matrix(a, larger(f->point_count ? POINT_ROWS : 0, sweeps ? r + 3 : 0), f->slots);
    l->has_omega = expands || f->point_count || !f->op_count;
    l->omega = carve_matrix(a, l->has_omega ? m : 0, m);
    if (f->point_count || !f->op_count) {
        l->input = carve_matrix(a, r + 1, f->input_size), l->output = carve_matrix(a, r + 2, m);
        l->changes = carve_matrix(a, f->point_count + 1, m);
    } else {
        l->input = l->output = s->values;
        if (a->base) l->output.at += f->output;
    }
    if (with_jacobian) l->jacobian = carve_matrix(a, f->input_size + f->known_size, m);
    if (!expands && !with_jacobian) return;
    s->adjoints = carve_matrix(a, m, f->slots);
    s->directions = carve_matrix(a, r, f->sources), s->orders = carve_matrix(a, s->top - 1, f->sources);
    s->slopes = carve_matrix(a, m, f->sources), s->lone = carve_reals(a, 1, (size_t)f->sources);
    if (expands) carve_residual_space(&l->residual, a, f);
}

/* Sources that only pad must count for nothing. They lie in the last panel of the units and of the products. */
static void clear_padding(const sweep *s) {
    const int ends[2] = {s->f->unit_sources, s->f->sources};
    for (int part = 0; part < 2; part++) {
        const int at = ends[part] - PANEL;
        if (ends[part] == (part ? ends[0] : 0)) continue;
        for (int c = 0; c < s->latent; c++) clear(ROW(s->directions, c) + at, PANEL);
        for (int k = 0; k < s->top - 1; k++) clear(ROW(s->orders, k) + at, PANEL);
        for (int o = 0; o < s->f->output_size; o++) clear(ROW(s->slopes, o) + at, PANEL);
        clear(s->lone + at, PANEL);
    }
}

/* See `Points` in moments/methods.py for the sums. */
static void linearise_by_points(const linearisation *l, const real *known) {
    const ptpe_function *f = l->sweep.f;
    const int m = f->output_size, r = f->latent, count = f->point_count;
    const real *points = (const real *)f->points, weight = R(f->point_weight);
    const matrix values = l->sweep.values, gains = from(l->output, 1, 0), changes = from(l->changes, 1, 0);
    for (int start = 0; start <= count; start += POINT_ROWS) { /* point 0 is the mean */
        const int rows = smaller(POINT_ROWS, count + 1 - start), skip = !start;
        for (int row = 0; row < rows; row++) copy(ROW(values, row), l->input.at, f->input_size);
        view offsets = {points + (ptrdiff_t)(start + skip - 1) * r, r, 1};
        multiply(from(values, skip, 0), offsets, from(l->input, 1, 0), rows - skip, r, f->input_size, 1);
        run_points(f, known, values, rows);
        for (int row = 0; row < rows; row++) copy(ROW(l->changes, start + row), ROW(values, row) + f->output, m);
    }
    real *shift = ROW(l->output, r + 1);
    clear(shift, m);
    for (int p = 0; p < count; p++) {
        real *change = ROW(changes, p);
        EACH_VECTOR(i, m) store(change + i, load(change + i) - load(l->changes.at + i));
        for (int o = 0; f->angles && o < m; o++) change[o] = f->angles[o] ? wrap_angle(change[o]) : change[o];
        EACH_VECTOR(i, m) store(shift + i, load(shift + i) + weight * load(change + i));
    }
    multiply(gains, (view){points, 1, r}, changes, r, count, m, 0);
    EACH_VECTOR(i, m) scale_gains(from(gains, 0, i), from(gains, 0, i), splat(-weight), r, LANES);
    multiply(changes, (view){points, r, 1}, gains, count, r, m, 1);
    multiply(l->omega, transposed(changes), changes, m, count, m, 0);
    EACH_VECTOR(i, m) {
        scale_gains(from(gains, 0, i), from(gains, 0, i), splat(-1), r, LANES);
        store(l->output.at + i, load(l->changes.at + i) + load(shift + i));
        for (int o = 0; o < m; o++) {
            real *entry = ROW(l->omega, o) + i;
            store(entry, weight * load(entry) + R(f->point_centre) * shift[o] * load(shift + i));
        }
    }
}

/* Copy what the caller has found: see `ptpe_function`. */
static void read_linearisation(const linearisation *l, const real *given) {
    const int m = l->sweep.f->output_size, rows = 1 + l->sweep.latent;
    copy_corner(l->output.at, l->output.stride, given, m, rows, m);
    copy_corner(l->omega.at, l->omega.stride, given + rows * m, m, m, m);
}

static void linearise(linearisation *l, const real *known, int lowest_level) {
    sweep *s = &l->sweep;
    s->known = known;
    if (!s->f->op_count) {
        read_linearisation(l, known);
    } else if (s->f->point_count) {
        linearise_by_points(l, known);
    } else {
        if (l->has_omega) clear_padding(s);
        sweep_forward(s);
        if (l->has_omega || lowest_level != PTPE_LEVEL_NONLINEAR) sweep_backward(s, lowest_level);
        if (l->has_omega && s->f->has_branches) keep_finite_sources(s);
        if (l->has_omega) residual_covariance(l->omega, s, &l->residual);
    }
}

/* Points give only G = J B, which says nothing of directions without variance. With the slope D at the mean in
 * `jacobian`, and its gains D B in the sweep, this makes J = D + (G - D B) B^+. */
static void regress_jacobian(const linearisation *l) {
    const ptpe_function *f = l->sweep.f;
    const matrix excess = l->changes;
    for (int c = f->input_size - 1; c >= 0; c--) {
        const real *column = ROW(l->input, c + 1), *local = ROW(l->sweep.values, c + 1) + f->output;
        for (int o = 0; o < f->output_size; o++) {
            real rest = ROW(l->output, c + 1)[o] - local[o];
            for (int k = c + 1; k < f->input_size; k++) rest -= column[k] * ROW(excess, k)[o];
            ROW(excess, c)[o] = column[c] != 0 ? rest / column[c] : 0;
            ROW(l->jacobian, c)[o] += ROW(excess, c)[o];
        }
    }
}

/* As `linearise`, and fills `jacobian` too. B must be lower triangular. */
static void linearise_with_jacobian(linearisation *l, const real *known) {
    const sweep *s = &l->sweep;
    const ptpe_function *f = s->f;
    linearise(l, known, PTPE_LEVEL_KNOWN);
    if (f->point_count) {
        for (int c = 0; c <= f->latent; c++) copy(ROW(s->values, c), ROW(l->input, c), f->input_size);
        sweep_forward(s);
        sweep_backward(s, PTPE_LEVEL_KNOWN);
    }
    for (int i = 0; i < f->input_size + f->known_size; i++) clear(ROW(l->jacobian, i), f->output_size);
    for (const ptpe_op *op = f->ops; op < f->ops + f->op_count; op++) {
        if (op->kind != PTPE_STATE && op->kind != PTPE_KNOWN) continue;
        const int first = op->kind == PTPE_STATE ? 0 : f->input_size + op->a;
        for (int i = 0; i < op->size; i++) {
            for (int o = 0; o < f->output_size; o++) ROW(l->jacobian, first + i)[o] += ROW(s->adjoints, o)[op->out + i];
        }
    }
    if (f->point_count) regress_jacobian(l);
}

/* Entry (i, j) of the outputs' covariance G G' + Omega. */
static real output_cov(const linearisation *l, int i, int j) {
    real sum = l->has_omega ? ROW(l->omega, i)[j] : 0;
    for (int c = 1; c <= l->sweep.latent; c++) sum += ROW(l->output, c)[i] * ROW(l->output, c)[j];
    return sum;
}
