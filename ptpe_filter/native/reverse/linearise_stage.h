/* Reverse the first part of a step: from the gradient against the added noise back to its matrix or its function. */

/* Where the gradients against one step's data are added, or NULL for those that are not wanted. `report` is read. */
typedef struct {
    real *known, *z, *noise, *input_noise;
    const real *report;
} data_gradient;

/* What is needed to reverse a stage's noise. */
typedef struct {
    step *s;
    function_gradient function;
    matrix grads; /* for the slots of the noise's function */
} noise_gradient;

static void carve_noise_gradient(noise_gradient *g, arena *a, step *s) {
    g->s = s, g->function.f = &s->stage->noise, g->grads = carve_matrix(a, 1, s->stage->noise.slots);
}

/* Given `scale` times `grad`, against `noise_at` for a state at `mean`. Adds to `mean_grad`. */
static void reverse_noise(noise_gradient *g, const real *mean, const ptpe_data *data, const data_gradient *to,
                          matrix grad, real scale, real *mean_grad) {
    step *s = g->s;
    const ptpe_stage *stage = s->stage;
    const ptpe_function *f = &stage->noise;
    const int m = stage->size, wants_dt = stage->dt_index >= 0 && to->known;
    if (!f->op_count && !to->noise && !wants_dt) return;
    find_noise(s, mean, data);
    real *on_noise = f->op_count ? g->grads.at + f->output : to->noise;
    if (f->op_count) clear(g->grads.at, f->slots);
    for (int i = 0; i < m; i++) {
        for (int j = 0; j < m; j++) {
            const int place = s->noise_count > m ? i * m + j : i != j ? -1 : s->noise_count > 1 ? i : 0;
            const real each = scale * ROW(grad, i)[j];
            if (place < 0 || each == 0) continue;
            if (on_noise) on_noise[place] += s->noise_scale * each;
            if (wants_dt) to->known[stage->dt_index] += R(stage->noise_scale) * s->noise[place] * each;
        }
    }
    if (!f->op_count) return;
    g->function.known = to->known ? to->known + stage->noisy_size + stage->function.known_size : NULL;
    reverse_points(&g->function, s->noise_values, g->grads, 1);
    for (int i = 0; i < f->input_size; i++) mean_grad[input_row(s, i)] += g->grads.at[i];
}
