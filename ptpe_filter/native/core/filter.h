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
    matrix noise_values, cov, noise_root, omega_root, columns, sum;
    real *centres, *floors, *pushes, **root;
    const real *noise; /* a scalar, a diagonal or a matrix, by `noise_count` */
    int noise_count;
    int *seen;
} step;

static void carve_step(step *s, arena *a, const ptpe_stage *stage, int size) {
    const int outputs = stage->function.output_size, rows = size + stage->measures * stage->size;
    const int columns = size + stage->noisy_size + stage->size + outputs,
              noise = larger(stage->size, stage->noisy_size);
    s->stage = stage, s->size = size;
    carve_linearisation(&s->l, a, &stage->function, 0);
    s->factoring = carve_factor_space(a, rows, columns);
    s->noise_values = carve_matrix(a, 1, stage->noise.slots);
    s->cov = carve_matrix(a, noise, noise), s->noise_root = carve_matrix(a, noise, noise);
    s->omega_root = carve_matrix(a, outputs, outputs), s->columns = carve_matrix(a, columns, rows);
    s->sum = carve_matrix(a, stage->measures ? 0 : size, size);
    s->centres = carve_reals(a, 1, (size_t)rows), s->floors = carve_reals(a, 1, (size_t)rows);
    s->pushes = carve_reals(a, 1, (size_t)stage->state_size);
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
    for (int i = 0; i < q; i++)
        input.at[own + i] = known[i], memcpy(ROW(s->cov, i), cov + i * q, sizeof(real) * (size_t)q);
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
    for (int i = 0; i<count; i += count> m ? m + 1 : 1) {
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

/* Find the covariance of the added noise. Gives whether it is valid. */
static int find_noise(step *s, const real *belief, const ptpe_data *data, int check) {
    const ptpe_stage *stage = s->stage;
    s->noise = (const real *)data->noise, s->noise_count = stage->size * stage->size;
    if (stage->noise.op_count) {
        const real *known = (const real *)data->known;
        const int skip = stage->noisy_size + stage->function.known_size;
        for (int i = 0; i < stage->noise.input_size; i++) s->noise_values.at[i] = belief[input_row(stage, i)];
        run_points(&stage->noise, skip ? known + skip : known, s->noise_values, 1);
        s->noise = s->noise_values.at + stage->noise.output, s->noise_count = stage->noise.output_size, check = 1;
    }
    return !check || is_covariance(s, s->noise, s->noise_count);
}

INLINE real noise_at(const step *s, int i, int j) {
    const int m = s->stage->size;
    return s->noise_count > m ? s->noise[i * m + j] : i == j ? s->noise[s->noise_count > 1 ? i : 0] : 0;
}

/* Factor the noise of the outputs that are in use, in the order of `seen`. Gives its rank. */
static int factor_noise(const step *s, const ptpe_data *data, int used) {
    const real scale = s->stage->dt_index >= 0 ? ((const real *)data->known)[s->stage->dt_index] : 1;
    for (int i = 0; i < used; i++) {
        for (int j = 0; j < used; j++) ROW(s->cov, i)[j] = scale * noise_at(s, s->seen[i], s->seen[j]);
    }
    return factor(s->noise_root, s->cov, used, &s->factoring);
}

static void write_prediction(const step *s, real *mean, real *cov) {
    const linearisation *l = &s->l;
    const uint8_t *angles = s->stage->function.angles;
    const int m = s->stage->size;
    for (int i = 0; i < m; i++) {
        mean[i] = angles && angles[i] ? wrap_angle(l->output.at[i]) : l->output.at[i];
        for (int j = 0; j <= i; j++) {
            real sum = noise_at(s, i, j) + (l->has_omega ? ROW(l->omega, i)[j] : 0);
            for (int c = 1; c <= s->stage->function.latent; c++) sum += ROW(l->output, c)[i] * ROW(l->output, c)[j];
            cov[i * m + j] = cov[j * m + i] = sum;
        }
    }
}

/* Put a vector of the function's outputs in its rows of `column`. */
INLINE void place(const step *s, real *column, const real *outputs, int used) {
    const ptpe_stage *stage = s->stage;
    real *hidden = column + s->readings + stage->hidden_start;
    if (used == stage->size)
        EACH_VECTOR(i, used) put(column + i, load(outputs + i), used - i);
    else
        for (int i = 0; i < used; i++) column[i] = outputs[s->seen[i]];
    EACH_VECTOR(i, stage->hidden_size) put(hidden + i, load(outputs + stage->size + i), stage->hidden_size - i);
}

/* Fill `centres`, and `columns` but for Omega. Gives the number of columns, or -1 if the function's output is not
 * finite. */
static int write_rows(const step *s, const real *belief, int used, int noise_rank) {
    const ptpe_stage *stage = s->stage;
    const linearisation *l = &s->l;
    const int size = s->size, rows = s->readings + size, outputs = stage->function.output_size;
    const int latent = stage->function.latent, width = latent - stage->noisy_size;
    int count = size + stage->noisy_size;
    for (int o = 0, next = 0; l->has_omega && o < outputs; o++) { /* what is missing may be anything */
        if (o >= stage->size || (next < used && s->seen[next] == o && ++next)) {
            if (0 * ROW(l->omega, o)[o] != 0) return -1;
        } else {
            for (int p = 0; p < outputs; p++) ROW(l->omega, o)[p] = ROW(l->omega, p)[o] = 0;
        }
    }
    memset(s->columns.at, 0, sizeof(real) * (size_t)((count + noise_rank) * s->columns.stride));
    for (int row = stage->measures ? 0 : stage->size; row < size; row++) {
        if (row >= stage->hidden_start && row < stage->hidden_start + stage->hidden_size) continue;
        const real *lower = belief + (ptrdiff_t)(row + 1) * size;
        s->centres[s->readings + row] = belief[row];
        for (int c = 0; c <= row; c++) ROW(s->columns, c)[s->readings + row] = lower[c];
    }
    place(s, s->centres, l->output.at, used);
    for (int c = 0; c < latent; c++)
        place(s, ROW(s->columns, c < width ? c : c - width + size), ROW(l->output, c + 1), used);
    if (!all_finite(s->centres, rows) || !all_finite(s->columns.at, count * s->columns.stride)) return -1;
    for (int c = 0; c < noise_rank; c++) copy(ROW(s->columns, count++), ROW(s->noise_root, c), used);
    return count;
}

/* Append a factor of Omega to the `count` columns, and give their new number. */
static int append_residual(const step *s, int count, int used) {
    const int rank =
        s->l.has_omega ? factor(s->omega_root, s->l.omega, s->stage->function.output_size, &s->factoring) : 0;
    for (int c = 0; c < rank; c++, count++) {
        clear(ROW(s->columns, count), s->readings + s->size);
        place(s, ROW(s->columns, count), ROW(s->omega_root, c), used);
    }
    return count;
}

/* A predict only adds, so where the sum is well conditioned its Cholesky factor serves, at a third of the cost. */
static int predict_directly(const step *s, int count) {
    const int size = s->size, outputs = s->stage->function.output_size;
    if (s->stage->measures || !s->l.has_omega) return 0;
    multiply(s->sum, transposed(s->columns), s->columns, size, count, size, 0);
    for (int o = 0; o < outputs; o++) {
        real *row = ROW(s->sum, o);
        EACH_VECTOR(i, outputs) store(row + i, load(row + i) + only(load(ROW(s->l.omega, o) + i), outputs - i));
    }
    for (int i = 0; i < size; i++) s->root[i] = ROW(s->sum, i);
    return factor_well_conditioned(s->sum, size, &s->factoring);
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
        for (int c = 1; c <= f->latent; c++)
            square += ROW(s->l.output, c)[s->seen[i]] * ROW(s->l.output, c)[s->seen[i]];
        s->floors[i] += 0 * square == 0 ? EXACTNESS * LIBM(sqrt)(square) : 0;
        s->floors[i] += f->point_count ? ROUNDING * LIBM(fabs)(s->centres[i]) : 0;
    }
}

/* Move `centres` by the readings and give their log-likelihood. Gives whether they pass the gate. */
static int condition(const step *s, const real *z, double *log_likelihood) {
    const uint8_t *angles = s->stage->function.angles;
    const int rows = s->readings + s->size;
    real distance = 0, *centres = s->centres; /* the readings' rows hold minus the innovation */
    int freedom = 0;
    for (int i = 0; i < s->readings; i++) {
        real innovation = z[s->seen[i]] - centres[i];
        centres[i] = angles && angles[s->seen[i]] ? -wrap_angle(innovation) : -innovation;
    }
    for (int i = 0; i < s->readings; i++) {
        const real *column = s->root[i];
        if (!column) continue;
        const real white = -centres[i] / column[i];
        for (int j = i + 1; j < rows; j++) centres[j] += white * column[j];
        *log_likelihood -= (double)(R(0.5) * white * white + LIBM(log)(column[i]) + R(0.91893853320467274178));
        distance += white * white, freedom++;
    }
    return !s->stage->gate || !(distance > ((const real *)s->stage->gate)[freedom]);
}

#define BOUND_SWEEPS 200

/* Move the mean to the most probable point within the bounds, by Hildreth's method (estimation/bounds.py). */
static void project_on_bounds(const step *s, real *belief) {
    const int n = s->stage->state_size, size = s->size;
    const real *lower = (const real *)s->stage->bounds, *upper = lower + n, *root = belief + size;
    memset(s->pushes, 0, sizeof(real) * (size_t)n);
    for (int sweep = 0, moved = 1; moved && sweep < BOUND_SWEEPS; sweep++) {
        moved = 0;
        for (int i = 0; i < n; i++) {
            const real *row = root + (ptrdiff_t)i * size, free = belief[i] - s->pushes[i];
            const real push = (free < lower[i] ? lower[i] : free > upper[i] ? upper[i] : free) - free;
            const real change = push - s->pushes[i];
            real var = 0;
            for (int c = 0; change != 0 && c <= i; c++) var += row[c] * row[c];
            if (!(var > 0)) continue;
            for (int j = 0; j < size; j++) {
                real cov = 0;
                for (int c = 0; c <= i; c++) cov += root[(ptrdiff_t)j * size + c] * row[c];
                belief[j] += cov / var * change;
            }
            s->pushes[i] = push, moved |= change * change > EXACTNESS * EXACTNESS * var;
        }
    }
    for (int i = 0; i < n; i++)
        belief[i] = belief[i] < lower[i] ? lower[i] : belief[i] > upper[i] ? upper[i] : belief[i];
}

/* Run the stage with the outputs in `seen`. Gives a failure, or -1 if the gate turns the readings away. */
static int transfer(step *s, const real *belief, const ptpe_data *data, int check_noise, int used, real *next,
                    double *log_likelihood) {
    const ptpe_stage *stage = s->stage;
    const real *known = (const real *)data->known;
    const int size = s->size;
    s->readings = stage->measures ? used : 0, *log_likelihood = 0;
    if (!used && !stage->hidden_size && !check_noise && !data->z_mean) {
        memmove(next, belief, sizeof(real) * (size_t)size * (size_t)(size + 1));
        return PTPE_OK;
    }
    write_input(s, belief, data);
    linearise(&s->l, stage->noisy_size ? known + stage->noisy_size : known, 0);
    const int valid = find_noise(s, belief, data, check_noise), noise_rank = valid ? factor_noise(s, data, used) : 0;
    if (data->z_mean) write_prediction(s, (real *)data->z_mean, (real *)data->z_cov);
    int count = write_rows(s, belief, used, noise_rank);
    if (count < 0 || !valid) return count < 0 ? PTPE_BAD_OUTPUT : PTPE_BAD_NOISE;
    if (!predict_directly(s, count)) {
        const int exact = noise_rank < s->readings;
        count = append_residual(s, count, used);
        if (exact) write_floors(s, belief, data, count);
        triangularise(s->root, s->columns, count, s->readings + size, s->readings, exact ? s->floors : NULL,
                      &s->factoring);
    }
    if (s->readings && !condition(s, (const real *)data->z, log_likelihood)) return -1;
    memcpy(next, s->centres + s->readings, sizeof(real) * (size_t)size);
    write_lower(next + size, s->root, s->readings, size);
    return PTPE_OK;
}

/* `next` may be `belief` itself. After a failure it holds nothing of use. */
static int take_step(step *s, const real *belief, const ptpe_data *data, int check_noise, real *next,
                     double *log_likelihood) {
    const ptpe_stage *stage = s->stage;
    const real *z = (const real *)data->z;
    int used = 0;
    for (int i = 0; i < stage->size; i++) {
        if (!stage->measures || z[i] == z[i]) s->seen[used++] = i;
    }
    int failure = transfer(s, belief, data, check_noise, used, next, log_likelihood);
    if (data->rejected) *data->rejected = failure < 0;
    if (failure < 0) failure = transfer(s, belief, data, 0, 0, next, log_likelihood);
    if (failure) return failure;
    if (stage->bounds) project_on_bounds(s, next);
    for (int i = 0; stage->state_angles && i < stage->state_size; i++) {
        if (stage->state_angles[i]) next[i] = wrap_angle(next[i]);
    }
    return all_finite(next, (ptrdiff_t)s->size * (s->size + 1)) ? PTPE_OK : PTPE_OVERFLOW;
}

static int advance(const ptpe_stage *stage, int size, const void *belief, const ptpe_data *data, int check_noise,
                   void *next, double *log_likelihood, void *work) {
    arena a = {(char *)work, 0};
    step s;
    carve_step(&s, &a, stage, size);
    return take_step(&s, (const real *)belief, data, check_noise, (real *)next, log_likelihood);
}
