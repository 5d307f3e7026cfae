/* Every method gives the same thing: f(m + B xi) = mean + G xi + e, with e ~ N(0, Omega). */

#define POINT_ROWS 18 /* points that run together */

typedef struct {
    matrix input;  /* (1 + latent, inputs): the mean, then the columns of B. The caller fills it. */
    matrix output; /* (1 + latent, outputs): the mean, then the columns of G */
    matrix omega;
    int has_omega;
    sweep sweep;
    residual_space residual;
    matrix changes; /* by points: each one's output */
} linearisation;

static void carve_linearisation(linearisation *l, arena *a, const ptpe_function *f, int with_jacobian) {
    const int m = f->output_size, r = f->latent, expands = f->order && f->sources && !f->point_count;
    sweep *s = &l->sweep;
    s->f = f, s->constants = (const real *)f->constants, s->latent = r, s->top = f->order + 2;
    s->values = carve_matrix(a, f->point_count ? POINT_ROWS : r + 3, f->slots);
    l->omega = carve_matrix(a, m, m), l->has_omega = expands || f->point_count;
    if (f->point_count) {
        l->input = carve_matrix(a, r + 1, f->input_size), l->output = carve_matrix(a, r + 2, m);
        l->changes = carve_matrix(a, f->point_count + 1, m);
        return;
    }
    l->input = l->output = s->values;
    if (a->base) l->output.at += f->output;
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

static void linearise(linearisation *l, const real *known, int with_jacobian) {
    sweep *s = &l->sweep;
    if (s->f->point_count) {
        linearise_by_points(l, known);
        return;
    }
    s->known = known;
    if (l->has_omega) clear_padding(s);
    sweep_forward(s);
    if (l->has_omega || with_jacobian) sweep_backward(s, with_jacobian ? PTPE_LEVEL_KNOWN : PTPE_LEVEL_NONLINEAR);
    if (l->has_omega) residual_covariance(l->omega, s, &l->residual);
}

static size_t transform_work(const ptpe_function *f) {
    arena a = {NULL, 0};
    linearisation l;
    carve_linearisation(&l, &a, f, 1);
    return a.used;
}

static void transform(const ptpe_function *f, int64_t count, const void *inputs, const void *known, void *results,
                      void *work) {
    const int n = f->input_size, m = f->output_size, r = f->latent, k = f->known_size;
    const real *input = (const real *)inputs;
    real *result = (real *)results;
    arena a = {(char *)work, 0};
    linearisation l;
    carve_linearisation(&l, &a, f, 1);
    for (int64_t track = 0; track < count; track++) {
        for (int c = 0; c <= r; c++, input += n) memcpy(ROW(l.input, c), input, sizeof(real) * (size_t)n);
        linearise(&l, k ? (const real *)known + track * k : NULL, 1);
        for (int o = 0; o < m; o++, result += n + k) {
            for (int c = 0; c <= r; c++) *result++ = ROW(l.output, c)[o];
            for (int p = 0; p < m; p++) *result++ = l.has_omega ? ROW(l.omega, o)[p] : 0;
            memset(result, 0, sizeof(real) * (size_t)(n + k));
            for (const ptpe_op *op = f->ops; !f->point_count && op < f->ops + f->op_count; op++) {
                if (op->kind != PTPE_STATE && op->kind != PTPE_KNOWN) continue;
                real *to = op->kind == PTPE_STATE ? result : result + n + op->a;
                for (int i = 0; i < op->size; i++) to[i] += ROW(l.sweep.adjoints, o)[op->out + i];
            }
        }
    }
}
