/* One predict or update of a square-root filter (estimation/algebra.py).
 *
 * The readings, if any, and the new state are written as linear maps of white noise. Triangularising those rows
 * gives the readings' factor, the state's slope against the whitened readings, and the state's new factor.
 */

typedef struct {
    const ptpe_stage *stage;
    int size, readings;
    linearisation l;
    factor_space factoring;
    matrix noise_values, cov, noise_root, omega_root, columns;
    real *centres, *floors, **root;
    int *seen;
} step;

static void carve_step(step *s, arena *a, const ptpe_stage *stage, int size) {
    const int outputs = stage->function.output_size, rows = size + stage->measures * stage->size;
    const int columns = size + stage->noisy_size + stage->size + outputs, noise = larger(stage->size, stage->noisy_size);
    s->stage = stage, s->size = size;
    carve_linearisation(&s->l, a, &stage->function, 0);
    s->factoring = carve_factor_space(a, rows, columns);
    s->noise_values = carve_matrix(a, 1, stage->noise.slots);
    s->cov = carve_matrix(a, noise, noise), s->noise_root = carve_matrix(a, noise, noise);
    s->omega_root = carve_matrix(a, outputs, outputs), s->columns = carve_matrix(a, columns, rows);
    s->centres = carve_reals(a, 1, (size_t)rows), s->floors = carve_reals(a, 1, (size_t)rows);
    s->root = (real **)carve(a, sizeof(real *) * (size_t)rows);
    s->seen = (int *)carve(a, sizeof(int) * (size_t)stage->size);
}

static size_t stage_work(const ptpe_stage *stage, int size) {
    arena a = {NULL, 0};
    step s;
    carve_step(&s, &a, stage, size);
    return a.used;
}

/* The row of the state that is the function's input number i. */
INLINE int input_row(const ptpe_stage *stage, int i) {
    return i < stage->state_size ? i : i - stage->state_size + stage->hidden_start;
}

/* Fill the function's input: x and its hidden state, then the noisy part of u. */
static void write_input(const step *s, const real *belief, const ptpe_data *data) {
    const ptpe_stage *stage = s->stage;
    const int own = stage->state_size + stage->hidden_size, q = stage->noisy_size, width = stage->function.latent - q;
    const matrix input = s->l.input;
    for (int c = 0; c <= stage->function.latent; c++) clear(ROW(input, c), own + q);
    for (int i = 0; i < own; i++) {
        const int row = input_row(stage, i);
        input.at[i] = belief[row];
        for (int c = 0; c <= row; c++) ROW(input, c + 1)[i] = belief[(ptrdiff_t)(row + 1) * s->size + c];
    }
    if (!q) return;
    const real *known = (const real *)data->known, *cov = (const real *)data->input_noise;
    for (int i = 0; i < q; i++) input.at[own + i] = known[i], memcpy(ROW(s->cov, i), cov + i * q, sizeof(real) * (size_t)q);
    int rank = factor(s->noise_root, s->cov, q, &s->factoring);
    triangularise(s->root, s->noise_root, rank, q, 0, NULL, &s->factoring);
    for (int c = 0; c < q; c++) {
        for (int i = c; s->root[c] && i < q; i++) ROW(input, 1 + width + c)[own + i] = s->root[c][i];
    }
}

/* Whether `given` is symmetric and positive semi-definite. It is a scalar, a diagonal or a matrix, by its `count`. */
static int is_covariance(const step *s, const real *given, int count) {
    const int m = s->stage->size;
    if (!all_finite(given, count)) return 0;
    for (int i = 0; i < count; i += count > m ? m + 1 : 1) {
        if (given[i] < 0) return 0;
    }
    if (count <= m) return 1;
    for (int i = 0; i < m; i++) memcpy(ROW(s->cov, i), given + i * m, sizeof(real) * (size_t)m);
    int rank = factor(s->noise_root, s->cov, m, &s->factoring);
    for (int i = 0; i < m; i++) {
        for (int j = 0; j < m; j++) {
            real error = given[i * m + j], limit = LIBM(sqrt)(given[i * m + i]) * LIBM(sqrt)(given[j * m + j]);
            for (int c = 0; c < rank; c++) error -= ROW(s->noise_root, c)[i] * ROW(s->noise_root, c)[j];
            if (!(LIBM(fabs)(error) <= (PTPE_FLOAT ? R(1e-4) : R(1e-6)) * limit)) return 0;
        }
    }
    return 1;
}

/* Factor the noise of the outputs that are in use, in the order of `seen`. Gives its rank, or -1 if it is invalid. */
static int factor_noise(const step *s, const real *belief, const ptpe_data *data, int check, int used) {
    const ptpe_stage *stage = s->stage;
    const real *known = (const real *)data->known, *given = (const real *)data->noise;
    const int m = stage->size;
    int count = m * m;
    if (stage->noise.op_count) {
        const int skip = stage->noisy_size + stage->function.known_size;
        for (int i = 0; i < stage->noise.input_size; i++) s->noise_values.at[i] = belief[input_row(stage, i)];
        run_points(&stage->noise, skip ? known + skip : known, s->noise_values, 1);
        given = s->noise_values.at + stage->noise.output, count = stage->noise.output_size, check = 1;
    }
    if (check && !is_covariance(s, given, count)) return -1;
    const real scale = stage->dt_index >= 0 ? known[stage->dt_index] : 1;
    for (int i = 0; i < used; i++) {
        const int row = s->seen[i];
        clear(ROW(s->cov, i), used);
        if (count <= m) ROW(s->cov, i)[i] = scale * given[count > 1 ? row : 0];
        for (int j = 0; count > m && j < used; j++) ROW(s->cov, i)[j] = scale * given[row * m + s->seen[j]];
    }
    return factor(s->noise_root, s->cov, used, &s->factoring);
}

/* Put a vector of the function's outputs in its rows of `column`. */
INLINE void place(const step *s, real *column, const real *outputs, int used) {
    const ptpe_stage *stage = s->stage;
    real *hidden = column + s->readings + stage->hidden_start;
    if (used == stage->size) EACH_VECTOR(i, used) put(column + i, load(outputs + i), used - i);
    else for (int i = 0; i < used; i++) column[i] = outputs[s->seen[i]];
    EACH_VECTOR(i, stage->hidden_size) put(hidden + i, load(outputs + stage->size + i), stage->hidden_size - i);
}

/* Fill `centres` and `columns`. Gives the number of columns, or -1 if the function's output is not finite. */
static int write_rows(const step *s, const real *belief, int used, int noise_rank) {
    const ptpe_stage *stage = s->stage;
    const linearisation *l = &s->l;
    const int size = s->size, rows = s->readings + size, outputs = stage->function.output_size;
    const int latent = stage->function.latent, width = latent - stage->noisy_size;
    int omega_rank = 0, count = size + stage->noisy_size;
    if (l->has_omega) {
        for (int o = 0, next = 0; o < stage->size; o++) { /* what is missing may be anything */
            if (next < used && s->seen[next] == o) next++;
            else for (int p = 0; p < outputs; p++) ROW(l->omega, o)[p] = ROW(l->omega, p)[o] = 0;
        }
        for (int o = 0; o < outputs; o++) {
            if (0 * ROW(l->omega, o)[o] != 0) return -1;
        }
        omega_rank = factor(s->omega_root, l->omega, outputs, &s->factoring);
    }
    memset(s->columns.at, 0, sizeof(real) * (size_t)((count + noise_rank + omega_rank) * s->columns.stride));
    for (int row = stage->measures ? 0 : stage->size; row < size; row++) {
        if (row >= stage->hidden_start && row < stage->hidden_start + stage->hidden_size) continue;
        const real *lower = belief + (ptrdiff_t)(row + 1) * size;
        s->centres[s->readings + row] = belief[row];
        for (int c = 0; c <= row; c++) ROW(s->columns, c)[s->readings + row] = lower[c];
    }
    place(s, s->centres, l->output.at, used);
    for (int c = 0; c < latent; c++) place(s, ROW(s->columns, c < width ? c : c - width + size), ROW(l->output, c + 1), used);
    if (!all_finite(s->centres, rows) || !all_finite(s->columns.at, count * s->columns.stride)) return -1;
    for (int c = 0; c < omega_rank; c++) place(s, ROW(s->columns, count++), ROW(s->omega_root, c), used);
    for (int c = 0; c < noise_rank; c++) copy(ROW(s->columns, count++), ROW(s->noise_root, c), used);
    return count;
}

/* For noise-free readings, the pivots that are only rounding error. A second linearisation, about independent
 * variables of the same variances, measures the terms that cancelled. */
static void write_floors(step *s, const real *belief, const ptpe_data *data, int count) {
    const ptpe_function *f = &s->stage->function;
    const matrix input = s->l.input;
    const int rows = s->readings + s->size;
    for (int c = 0; c < count; c++) s->factoring.open[c] = ROW(s->columns, c);
    row_squares(s->floors, s->factoring.open, count, 0, rows);
    for (int i = 0; i < rows; i++) s->floors[i] = EXACTNESS * LIBM(sqrt)(s->floors[i]);
    write_input(s, belief, data);
    for (int i = 0; i < f->input_size; i++) {
        real square = 0;
        for (int c = 1; c <= f->latent; c++) square += ROW(input, c)[i] * ROW(input, c)[i], ROW(input, c)[i] = 0;
        ROW(input, i + 1)[i] = LIBM(sqrt)(square);
    }
    linearise(&s->l, (const real *)data->known, 0);
    for (int i = 0; i < s->readings; i++) {
        real square = 0;
        for (int c = 1; c <= f->latent; c++) square += ROW(s->l.output, c)[s->seen[i]] * ROW(s->l.output, c)[s->seen[i]];
        s->floors[i] += 0 * square == 0 ? EXACTNESS * LIBM(sqrt)(square) : 0;
        s->floors[i] += f->point_count ? ROUNDING * LIBM(fabs)(s->centres[i]) : 0;
    }
}

/* Move `centres` by the readings, and give their log-likelihood. */
static double condition(const step *s, const real *z) {
    const uint8_t *angles = s->stage->function.angles;
    const int rows = s->readings + s->size;
    double log_likelihood = 0;
    real *centres = s->centres; /* the readings' rows hold minus the innovation */
    for (int i = 0; i < s->readings; i++) {
        real innovation = z[s->seen[i]] - centres[i];
        centres[i] = angles && angles[s->seen[i]] ? -wrap_angle(innovation) : -innovation;
    }
    for (int i = 0; i < s->readings; i++) {
        const real *column = s->root[i];
        if (!column) continue;
        const real white = -centres[i] / column[i];
        for (int j = i + 1; j < rows; j++) centres[j] += white * column[j];
        log_likelihood -= (double)(R(0.5) * white * white + LIBM(log)(column[i]) + R(0.91893853320467274178));
    }
    return log_likelihood;
}

/* `next` may be `belief` itself. After a failure it holds nothing of use. */
static int take_step(step *s, const real *belief, const ptpe_data *data, int check_noise, real *next, double *log_likelihood) {
    const ptpe_stage *stage = s->stage;
    const real *z = (const real *)data->z, *known = (const real *)data->known;
    const int size = s->size;
    int used = 0;
    for (int i = 0; i < stage->size; i++) {
        if (!stage->measures || z[i] == z[i]) s->seen[used++] = i;
    }
    s->readings = stage->measures ? used : 0, *log_likelihood = 0;
    if (!used && !stage->hidden_size && !check_noise) {
        memmove(next, belief, sizeof(real) * (size_t)size * (size_t)(size + 1));
    } else {
        write_input(s, belief, data);
        linearise(&s->l, stage->noisy_size ? known + stage->noisy_size : known, 0);
        const int noise_rank = factor_noise(s, belief, data, check_noise, used);
        const int count = write_rows(s, belief, used, larger(noise_rank, 0)), exact = noise_rank < s->readings;
        if (count < 0) return PTPE_BAD_OUTPUT;
        if (noise_rank < 0) return PTPE_BAD_NOISE;
        if (exact) write_floors(s, belief, data, count);
        triangularise(s->root, s->columns, count, s->readings + size, s->readings, exact ? s->floors : NULL, &s->factoring);
        if (s->readings) *log_likelihood = condition(s, z);
        memcpy(next, s->centres + s->readings, sizeof(real) * (size_t)size);
        write_lower(next + size, s->root, s->readings, size);
    }
    for (int i = 0; stage->state_angles && i < stage->state_size; i++) {
        if (stage->state_angles[i]) next[i] = wrap_angle(next[i]);
    }
    return all_finite(next, (ptrdiff_t)size * (size + 1)) ? PTPE_OK : PTPE_OVERFLOW;
}

static int advance(const ptpe_stage *stage, int size, const void *belief, const ptpe_data *data, int check_noise,
                   void *next, double *log_likelihood, void *work) {
    arena a = {(char *)work, 0};
    step s;
    carve_step(&s, &a, stage, size);
    return take_step(&s, (const real *)belief, data, check_noise, (real *)next, log_likelihood);
}
