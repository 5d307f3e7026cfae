/* One predict or update of a square-root Gaussian (filters/gaussian.py), in three steps.
 *
 * `linearise_stage` gives the function's mean, gain and residual. `innovate` writes the readings, if any, and the new
 * state as linear maps of white noise. Triangularising those rows gives the readings' factor, the state's slope against
 * the whitened innovation, and the state's new factor. `correct` then moves the mean along that slope.
 */

#define NOISE_FUNCTION_SLACK R(1e-4) /* a function may have computed its covariance in float */
#define HALF_LOG_TWO_PI R(0.91893853320467274178)

typedef struct {
    const ptpe_filter *filter;
    const ptpe_stage *stage;
    int size;   /* of the Gaussians that it takes, which may be augmented */
    int rows;   /* of the joint, after the readings. Without a rank, they are the Gaussian's. */
    int hidden; /* how many hidden values the function's new ones replace */
    int gates;  /* whether it leaves out a reading that lies outside the gate */

    int *seen, used; /* the outputs that count: all of a predict's, and the readings that are not missing */
    int readings;    /* `used`, or 0 for a predict */
    int mixed;       /* how many of the first columns of the Gaussian's factor change */

    linearisation l;
    integrator *integrator; /* for a stage in substeps. Other stages may overwrite it, so each step carves it anew. */
    arena integrator_room;
    matrix noise_values;
    const real *noise; /* a scalar, a diagonal or a matrix, by `noise_count` */
    int noise_count, noise_is_valid;
    real noise_scale;

    factoring small, joint; /* for noises and the function's input, and for the rows of the readings and the state */
    matrix omega_root;
    real *centres;        /* of the joint's rows. After `innovate`, the readings' hold the whitened innovation. */
    real *floors, *terms; /* for readings without noise: see `write_floors` */
    real log_likelihood, nis;
    int freedom; /* how many readings had any variance */
    projection projection;
    struct reduction *reduction; /* for a filter with a rank: see reduced_step.h */
} step;

INLINE int has_substeps(const ptpe_stage *stage) { return PTPE_WITH_SUBSTEPS && stage->substeps; }

/* All but the joint. With `relinearises`, it can linearise about another Gaussian than the one that it advances. */
static void carve_linearising(step *s, arena *a, const ptpe_filter *filter, const ptpe_stage *stage, int size,
                              int relinearises) {
    const ptpe_function *f = &stage->function;
    const int with_jacobian = relinearises || has_substeps(stage);
    const int small = larger(stage->size, with_jacobian ? f->input_size : stage->noisy_size);
    s->filter = filter, s->stage = stage, s->size = size, s->hidden = stage->hidden_size, s->gates = 1;
    s->seen = (int *)carve(a, sizeof(int) * (size_t)stage->size);
    carve_linearisation(&s->l, a, f, with_jacobian);
    if (has_substeps(stage)) {
        integrator measured;
        s->integrator = (integrator *)carve(a, sizeof measured);
        s->integrator_room = *a, carve_integrator(&measured, a, f);
    }
    s->noise_values = carve_matrix(a, 1, stage->noise.slots);
    s->small = carve_factoring(a, small, small, small);
    s->projection = carve_projection(a, filter, size);
}

/* For `s->rows` rows after the readings. */
static void carve_joint(step *s, arena *a, int cov_size, int columns) {
    const int rows = s->rows + s->stage->measures * s->stage->size;
    s->joint = carve_factoring(a, cov_size, rows, columns);
    s->centres = carve_reals(a, 1, (size_t)rows), s->floors = carve_reals(a, 1, (size_t)rows);
    s->terms = carve_reals(a, 1, (size_t)rows);
}

/* For an update, `z` may be NULL: then every reading is missing. */
static void select_outputs(step *s, const real *z) {
    s->used = 0;
    for (int i = 0; i < s->stage->size; i++) {
        if (!s->stage->measures || (z && z[i] == z[i])) s->seen[s->used++] = i;
    }
    s->readings = s->stage->measures ? s->used : 0;
}

/* Linearise */

/* The row of the state that is the function's input number i. */
INLINE int input_row(const step *s, int i) {
    const int n = s->filter->state_size;
    return i < n ? i : i - n + s->stage->hidden_start;
}

/* The known input that the function itself takes, which follows the noisy part of u. */
INLINE const real *exact_inputs(const step *s, const ptpe_data *data) {
    return s->stage->noisy_size ? (const real *)data->known + s->stage->noisy_size : (const real *)data->known;
}

/* Put the noisy part of u at the end of `input`, with its factor from column `first` on. */
static void write_noisy_inputs(const step *s, matrix input, const ptpe_data *data, int first) {
    const int q = s->stage->noisy_size, own = s->stage->function.input_size - q;
    if (!q) return;
    copy_reals(input.at + own, (const real *)data->known, q);
    load_symmetric(&s->small, (const real *)data->input_noise, q);
    factor_lower(&s->small, q);
    write_columns(from(input, 1 + first, own), &s->small, q);
}

/* As `write_input`, but for the noisy part of u, and from a Gaussian of low rank. */
static void write_reduced_input(const step *s, matrix input, const real *gaussian) {
    const ptpe_stage *stage = s->stage;
    const int n = s->filter->state_size;
    for (int c = 0; c <= stage->function.latent - stage->noisy_size; c++, gaussian += s->size) {
        copy_reals(ROW(input, c), gaussian, n);
        copy_reals(ROW(input, c) + n, gaussian + stage->hidden_start, stage->hidden_size);
    }
}

/* Fill the function's input from a Gaussian: x and its hidden state, then the noisy part of u. */
static void write_input(const step *s, matrix input, const real *gaussian, const ptpe_data *data) {
    const ptpe_function *f = &s->stage->function;
    for (int c = 0; c <= f->latent; c++) clear(ROW(input, c), f->input_size);
    if (is_reduced(s->filter)) write_reduced_input(s, input, gaussian);
    for (int i = 0; !is_reduced(s->filter) && i < f->input_size - s->stage->noisy_size; i++) {
        const int row = input_row(s, i);
        input.at[i] = gaussian[row];
        const real *factor_row = FACTOR_ROW(gaussian, s->size, row);
        real *to = ROW(input, 1) + i;
        for (int c = 0; c <= row; c++, to += input.stride) *to = factor_row[c];
    }
    write_noisy_inputs(s, input, data, f->latent - s->stage->noisy_size);
}

/* Find the covariance of the added noise, for a state at `mean`. */
static void find_noise(step *s, const real *mean, const ptpe_data *data) {
    const ptpe_stage *stage = s->stage;
    const real *known = (const real *)data->known;
    const int m = stage->size, skip = stage->noisy_size + stage->function.known_size;
    s->noise_scale = R(stage->noise_scale) * (stage->dt_index >= 0 ? known[stage->dt_index] : 1);
    s->noise = (const real *)data->noise, s->noise_count = m * m, s->noise_is_valid = 1;
    if (!stage->noise.op_count) return;
    for (int i = 0; i < stage->noise.input_size; i++) s->noise_values.at[i] = mean[input_row(s, i)];
    run_points(&stage->noise, skip ? known + skip : known, s->noise_values, 1);
    s->noise = s->noise_values.at + stage->noise.output, s->noise_count = stage->noise.output_size;
    if (s->noise_count > m) {
        s->noise_is_valid = is_covariance(&s->small, s->noise, m, NOISE_FUNCTION_SLACK);
    } else {
        for (int i = 0; i < s->noise_count; i++) s->noise_is_valid &= s->noise[i] >= 0 && 0 * s->noise[i] == 0;
    }
}

INLINE real noise_at(const step *s, int i, int j) {
    const int m = s->stage->size;
    if (s->noise_count > m) return s->noise_scale * (R(0.5) * s->noise[i * m + j] + R(0.5) * s->noise[j * m + i]);
    return i == j ? s->noise_scale * s->noise[s->noise_count > 1 ? i : 0] : 0;
}

/* About the smallest share of any noise's variance that the other noises do not tell. */
static real noise_independence(const step *s) {
    const int m = s->stage->size;
    int is_diagonal = 1;
    for (int i = 0; s->noise_count > m && i < m; i++) {
        for (int j = 0; j < i; j++) is_diagonal &= s->noise[i * m + j] == 0;
    }
    if (is_diagonal) return 1;
    load_symmetric(&s->small, s->noise, m);
    if (factor(s->small.columns, s->small.cov, m, &s->small.space) < m) return 0;
    const real *last = ROW(s->small.columns, m - 1); /* it has the smallest pivot */
    real share = 0;
    for (int i = 0; i < m; i++) share += last[i] * last[i] / ROW(s->small.cov, i)[i];
    return share;
}

/* Linearise about the input that is in place. The self-check judges the outputs that count, or all if none does. */
static void linearise_input(step *s, const ptpe_data *data, int with_jacobian) {
    for (int i = 0, passed = 0; s->l.has_omega && i < s->stage->size; i++) {
        const int is_seen = passed < s->used && s->seen[passed] == i;
        s->l.noise[i] = is_seen || !s->used ? noise_at(s, i, i) : R(INFINITY), passed += is_seen;
    }
    s->l.independence = s->stage->function.twin ? noise_independence(s) : 0;
    s->l.keeps_orders = s->filter->components > 1 || s->stage->gate; /* their decisions magnify small errors */
    linearise(&s->l, exact_inputs(s, data), with_jacobian);
}

/* The moments of a state's first `size` variables, which include a function's inputs. */
typedef struct {
    const real *at;
    int size;
} leading_moments;

/* Restate a linearisation that has its Jacobian, and was made about another mean, for `gaussian`:
 *     mean += J (m - m_about),   G = J L */
static void restate(const step *s, const real *gaussian, const ptpe_data *data, const real *about) {
    const ptpe_function *f = &s->stage->function;
    const linearisation *l = &s->l;
    for (int i = 0; i < f->input_size - s->stage->noisy_size; i++) {
        const int row = input_row(s, i);
        const real shift = state_difference(s->filter, row, gaussian[row], about[row]);
        for (int o = 0; o < f->output_size; o++) l->output.at[o] += shift * ROW(l->jacobian, i)[o];
    }
    write_input(s, l->input, gaussian, data);
    multiply(from(l->output, 1, 0), as_is(from(l->input, 1, 0)), l->jacobian, f->latent, f->input_size, f->output_size,
             0);
}

/* Write Q h for a substep at the state `mean`, or zero where that is not valid. Gives whether it is. */
static int write_substep_rate(step *s, matrix to, const real *mean, const ptpe_data *data) {
    find_noise(s, mean, data);
    for (int i = 0; i < s->stage->size; i++) {
        for (int j = 0; j < s->stage->size; j++) {
            ROW(to, i)[j] = s->noise_is_valid ? noise_at(s, i, j) / R(s->stage->substeps) : 0;
        }
    }
    return s->noise_is_valid;
}

/* Start the substeps from the moments `about`, or without them from those of `gaussian`. */
static void start_substeps(const step *s, const real *gaussian, const ptpe_data *data, leading_moments about) {
    integrator *w = s->integrator;
    const int n = w->n, q = s->stage->noisy_size;
    const real *input_noise = (const real *)data->input_noise;
    begin_substeps(w, s->stage, exact_inputs(s, data));
    copy_reals(w->mean, about.at ? about.at : gaussian, n), copy_reals(w->mean + n, (const real *)data->known, q);
    if (about.at) {
        copy_corner(w->cov.at, w->cov.stride, about.at + about.size, about.size, n, n);
    } else {
        write_own_cov(s->filter, w->product.at, gaussian, s->size);
        copy_corner(w->cov.at, w->cov.stride, w->product.at, n, n, n);
    }
    for (int i = 0; i < q; i++) {
        for (int j = 0; j < q; j++) ROW(w->cov, n + i)[n + j] = (input_noise[i * q + j] + input_noise[j * q + i]) / 2;
    }
}

/* Linearise each substep in turn, and leave the whole step's linearisation and noise as those of any other stage. */
static void linearise_substeps(step *s, const real *gaussian, const ptpe_data *data, leading_moments about) {
    integrator *w = s->integrator;
    linearisation *l = &s->l;
    const int n = s->stage->size;
    arena room = s->integrator_room;
    carve_integrator(w, &room, &s->stage->function);
    start_substeps(s, gaussian, data, about);
    int is_valid = write_substep_rate(s, w->at_start, w->mean, data);
    copy_matrix(w->at_end, w->at_start, n, n);
    while (w->done < s->stage->substeps) {
        write_substep_input(w, l, &s->small);
        place_check(&w->check, l->input, !w->done);
        linearise(l, w->known, 1);
        check_substep(&w->check, l, w->halved, s->stage->substeps);
        if (s->stage->noise.op_count) {
            clip_state(s->filter, w->clipped, l->output.at);
            is_valid &= write_substep_rate(s, w->at_end, w->clipped, data);
        }
        join_substep(w, l);
    }
    copy_matrix(l->jacobian, w->jacobian, w->p, n), l->sampled = w->sampled;
    if (l->has_omega) copy_matrix(l->omega, w->residual, n, n);
    copy_corner(w->product.at, n, w->noise.at, w->noise.stride, n, n);
    s->noise = w->product.at, s->noise_count = n * n, s->noise_scale = 1, s->noise_is_valid = is_valid;
    restate(s, gaussian, data, about.at ? about.at : gaussian);
}

static void linearise_stage(step *s, const real *gaussian, const ptpe_data *data) {
    if (has_substeps(s->stage)) {
        linearise_substeps(s, gaussian, data, (leading_moments){NULL, 0});
        return;
    }
    find_noise(s, gaussian, data);
    write_input(s, s->l.input, gaussian, data);
    linearise_input(s, data, 0);
}

/* Linearise about the moments `about`, and restate the result for `gaussian`. */
static void linearise_stage_about(step *s, const real *gaussian, const ptpe_data *data, leading_moments about) {
    const ptpe_function *f = &s->stage->function;
    const linearisation *l = &s->l;
    const int own = f->input_size - s->stage->noisy_size;
    for (int c = 0; c <= f->latent; c++) clear(ROW(l->input, c), f->input_size);
    for (int i = 0; i < own; i++) {
        const real *cov = FACTOR_ROW(about.at, about.size, input_row(s, i));
        l->input.at[i] = about.at[input_row(s, i)];
        for (int j = 0; j < own; j++) ROW(s->small.cov, i)[j] = cov[input_row(s, j)];
    }
    factor_lower(&s->small, own);
    write_columns(from(l->input, 1, 0), &s->small, own);
    write_noisy_inputs(s, l->input, data, own);
    find_noise(s, about.at, data);
    linearise_input(s, data, 1);
    restate(s, gaussian, data, about.at);
}

/* Innovate */

/* Put a vector of the function's outputs in its rows of `column`. */
INLINE void place(const step *s, real *column, const real *outputs) {
    const ptpe_stage *stage = s->stage;
    real *hidden = column + s->readings + stage->hidden_start;
    if (s->used == stage->size)
        EACH_VECTOR(i, s->used) put(column + i, load(outputs + i), s->used - i);
    else
        for (int i = 0; i < s->used; i++) column[i] = outputs[s->seen[i]];
    EACH_VECTOR(i, s->hidden) put(hidden + i, load(outputs + stage->size + i), s->hidden - i);
}

/* Clear Omega's rows for missing readings, which may hold anything. Gives whether the others are finite. */
static int mask_omega(const step *s) {
    const linearisation *l = &s->l;
    const int outputs = s->stage->function.output_size;
    int passed = 0; /* how many of `seen`, which is in order, lie before o */
    for (int o = 0; l->has_omega && o < outputs; o++) {
        const int is_hidden = o >= s->stage->size, is_seen = passed < s->used && s->seen[passed] == o;
        passed += is_seen;
        if (is_hidden || is_seen) {
            if (0 * ROW(l->omega, o)[o] != 0) return 0;
        } else {
            for (int p = 0; p < outputs; p++) ROW(l->omega, o)[p] = ROW(l->omega, p)[o] = 0;
        }
    }
    return 1;
}

/* Fill `centres`, and the joint's first mixed + noisy_size columns: the slopes against the state's and the input's own
 * white noise. Gives whether they are finite. */
static int write_rows(const step *s, const real *gaussian) {
    const ptpe_stage *stage = s->stage;
    const matrix columns = s->joint.columns;
    const int size = s->size, count = s->mixed + stage->noisy_size, width = stage->function.latent - stage->noisy_size;
    clear_reals(columns.at, count * columns.stride);
    for (int row = stage->measures ? 0 : stage->size; row < size; row++) {
        if (row >= stage->hidden_start && row < stage->hidden_start + s->hidden) continue;
        const real *factor_row = FACTOR_ROW(gaussian, size, row);
        s->centres[s->readings + row] = gaussian[row];
        for (int c = 0; c < smaller(row + 1, s->mixed); c++) ROW(columns, c)[s->readings + row] = factor_row[c];
    }
    place(s, s->centres, s->l.output.at);
    for (int c = 0; c < stage->function.latent; c++) {
        place(s, ROW(columns, c < width ? c : c - width + s->mixed), ROW(s->l.output, c + 1));
    }
    return all_finite(s->centres, s->readings + size) && all_finite(columns.at, count * columns.stride);
}

/* Append a factor of the noise to the joint's `count` columns, and give its rank. */
static int append_noise(const step *s, int count) {
    for (int i = 0; i < s->used; i++) {
        for (int j = 0; j < s->used; j++) ROW(s->small.cov, i)[j] = noise_at(s, s->seen[i], s->seen[j]);
    }
    const int rank = factor(s->small.columns, s->small.cov, s->used, &s->small.space);
    for (int c = 0; c < rank; c++) {
        clear(ROW(s->joint.columns, count + c), s->readings + s->rows);
        copy(ROW(s->joint.columns, count + c), ROW(s->small.columns, c), s->used);
    }
    return rank;
}

/* Likewise, a factor of Omega. */
static int append_residual(const step *s, int count) {
    const int outputs = s->stage->function.output_size;
    const int rank = s->l.has_omega ? factor(s->omega_root, s->l.omega, outputs, &s->joint.space) : 0;
    for (int c = 0; c < rank; c++) {
        clear(ROW(s->joint.columns, count + c), s->readings + s->size);
        place(s, ROW(s->joint.columns, count + c), ROW(s->omega_root, c));
    }
    return rank;
}

/* A predict only adds, so where the sum is well conditioned its Cholesky factor serves, at a third of the cost. */
static int factor_sum(const step *s, int count) {
    const int size = s->size, outputs = s->stage->function.output_size;
    const matrix sum = s->joint.cov;
    if (s->stage->measures || !s->l.has_omega || (s->hidden && s->stage->hidden_start != s->stage->size)) return 0;
    for (int i = 0; i < size; i++) {
        real *row = s->joint.root[i] = ROW(sum, i);
        for (int j = i / CHOLESKY_ROWS * CHOLESKY_ROWS / LANES * LANES; j < size; j += LANES) {
            store(row + j, i < outputs && j < outputs ? only(load(ROW(s->l.omega, i) + j), outputs - j) : ZERO);
        }
    }
    for (int i = 0; i < s->used; i++) {
        for (int j = i; j < s->used; j++) ROW(sum, i)[j] += noise_at(s, i, j);
    }
    return factor_well_conditioned(sum, s->joint.columns, count, size);
}

/* Add each reading's *term size* to `terms`: its deviation if the inputs were independent, and each also
 * uncertain by a small share of its mean (gaussian/algebra.py). That measures what cancels in a reading of what is
 * already known. It takes a second linearisation, which overwrites the first. */
static void measure_terms(step *s, const real *gaussian, const ptpe_data *data) {
    const ptpe_function *f = &s->stage->function;
    const matrix input = s->l.input, output = s->l.output;
    if (!f->op_count) {
        const real *given = (const real *)data->known + (1 + f->latent + f->output_size) * f->output_size;
        for (int i = 0; i < s->readings; i++) s->terms[i] += given[s->seen[i]];
        return;
    }
    write_input(s, input, gaussian, data);
    for (int i = 0; i < f->input_size; i++) {
        const real rounding = LIBM(sqrt)(HALF_DIGITS) * input.at[i];
        real square = rounding * rounding;
        for (int c = 1; c <= f->latent; c++) square += ROW(input, c)[i] * ROW(input, c)[i], ROW(input, c)[i] = 0;
        ROW(input, 1 + i % f->latent)[i] = LIBM(sqrt)(square); /* with a rank, inputs share the columns */
    }
    linearise_unchecked(&s->l, exact_inputs(s, data), 0);
    for (int i = 0; i < s->readings; i++) {
        real square = 0;
        for (int c = 1; c <= f->latent; c++) square += ROW(output, c)[s->seen[i]] * ROW(output, c)[s->seen[i]];
        s->terms[i] += 0 * square == 0 ? LIBM(sqrt)(square) : 0;
    }
}

/* Where some reading is free of noise: for each row, the pivots that are only rounding error. */
static void write_floors(step *s, const real *gaussian, const ptpe_data *data, int count) {
    const int rows = s->readings + s->rows;
    for (int c = 0; c < count; c++) s->joint.space.open[c] = ROW(s->joint.columns, c);
    row_squares(s->terms, s->joint.space.open, count, 0, rows);
    for (int i = 0; i < rows; i++) s->terms[i] = LIBM(sqrt)(s->terms[i]);
    measure_terms(s, gaussian, data);
    for (int i = 0; i < rows; i++) {
        const int by_points = i < s->readings && s->stage->function.point_count; /* their differences lose digits */
        s->floors[i] = EXACTNESS * s->terms[i] + (by_points ? ROUNDING * LIBM(fabs)(s->centres[i]) : 0);
    }
}

/* Replace the readings' centres by the whitened innovation, and score it. A reading without variance adds nothing if
 * it agrees with its prediction to half the digits. Otherwise it is impossible. */
static void whiten_innovation(step *s, const real *z, int has_terms) {
    /* Reading by reading, `whitened` takes the place of the part of the innovation that earlier readings leave. */
    real *unexplained = s->centres, *whitened = s->centres, *sizes = s->terms;
    for (int i = 0; i < s->readings; i++) {
        const real reading = z[s->seen[i]];
        sizes[i] = (has_terms ? sizes[i] : 0) + LIBM(fabs)(reading) + LIBM(fabs)(s->centres[i]);
        unexplained[i] = difference(s->stage->function.angles, s->seen[i], reading, s->centres[i]);
    }
    for (int i = 0; i < s->readings; i++) {
        const real *column = s->joint.root[i];
        if (!column) {
            if (LIBM(fabs)(unexplained[i]) > 8 * HALF_DIGITS * sizes[i]) s->nis = R(INFINITY);
            continue;
        }
        const real white = whitened[i] = unexplained[i] / column[i];
        for (int j = i + 1; j < s->readings; j++) unexplained[j] -= white * column[j];
        s->log_likelihood -= LIBM(log)(column[i]) + HALF_LOG_TWO_PI;
        s->nis += white * white, s->freedom++;
    }
    s->log_likelihood -= R(0.5) * s->nis;
}

/* Whether the stage leaves the Gaussian as it is. */
INLINE int is_idle(const step *s) { return !s->used && !s->hidden; }

/* Whether the reading is of the first n variables alone, and their factor is regular. Then the others' distribution
 * given those stays as it is, and so do the factor's later columns. */
static int leaves_later_columns(const step *s, const real *gaussian) {
    const int n = s->filter->state_size;
    if (!s->stage->measures || s->stage->function.latent != n || s->hidden || s->size == n) return 0;
    for (int i = 0; i < n; i++) {
        const real *row = FACTOR_ROW(gaussian, s->size, i);
        if (!(row[i] * row[i] > EPSILON * dot(row, row, i + 1))) return 0;
    }
    return 1;
}

/* Factor the joint Gaussian of the readings and the new state, and score the readings. Gives any failure. */
static int innovate(step *s, const real *gaussian, const ptpe_data *data) {
    s->log_likelihood = s->nis = 0, s->freedom = 0;
    if (is_idle(s)) return PTPE_OK;
    s->mixed = leaves_later_columns(s, gaussian) ? s->filter->state_size : s->size;
    if (!mask_omega(s) || !write_rows(s, gaussian)) return PTPE_BAD_OUTPUT;
    if (s->used && !s->noise_is_valid) return PTPE_BAD_NOISE;
    int count = s->mixed + s->stage->noisy_size;
    if (factor_sum(s, count)) return PTPE_OK;
    const int noise_rank = append_noise(s, count), exact = noise_rank < s->readings;
    count += noise_rank;
    count += append_residual(s, count);
    if (exact) write_floors(s, gaussian, data, count);
    triangularise_first(s->joint.root, s->joint.columns, count, s->readings + s->mixed, s->readings + s->size,
                        s->readings, exact ? s->floors : NULL, &s->joint.space);
    whiten_innovation(s, (const real *)data->z, exact);
    return PTPE_OK;
}

/* Correct */

/* Write the Gaussian after the stage. `next` may be `gaussian` itself. Gives any failure. */
static int correct(const step *s, const real *gaussian, real *next) {
    const int size = s->size;
    int finite = 1;
    if (next != gaussian) copy_reals(next, gaussian, gaussian_length(size));
    if (!is_idle(s)) {
        const real *whitened = s->centres, *prior_mean = s->centres + s->readings;
        copy_reals(next, prior_mean, size);
        for (int i = 0; i < s->readings; i++) {
            const real *slope = s->joint.root[i];
            for (int j = 0; slope && j < size; j++) next[j] += whitened[i] * slope[s->readings + j];
        }
        finite = write_lower_columns(next + size, s->joint.root, s->readings, size, s->mixed);
    }
    constrain_gaussian(&s->projection, next, size);
    return finite && all_finite(next, size) ? PTPE_OK : PTPE_OVERFLOW;
}
