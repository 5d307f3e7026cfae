/* Reverse the moments of a function alone, where they are the closed form's. */

typedef struct {
    ptpe_function function;
    transform forward;
    linearisation_gradient own;
} transform_gradient;

static void carve_transform_gradient(transform_gradient *g, arena *a, const ptpe_function *f) {
    g->function = reversible(*f);
    carve_transform(&g->forward, a, &g->function);
    carve_linearisation_gradient(&g->own, a, &g->forward.l, f->cells);
}

static size_t reverse_moments_work(const ptpe_function *f) {
    arena a = {NULL, 0};
    transform_gradient g;
    carve_transform_gradient(&g, &a, f);
    return a.used;
}

static void reverse_moments(const ptpe_moment_gradients *call, void *work) {
    const ptpe_function *f = call->function;
    const int n = f->input_size, m = f->output_size, k = f->known_size;
    arena a = {(char *)work, 0};
    transform_gradient g;
    linearisation_gradient *own = &g.own;
    carve_transform_gradient(&g, &a, f);
    own->sweep.function.weights = call->weights;
    for (int64_t track = 0; track < call->count; track++) {
        const matrix jacobian = {(real *)call->jacobian + track * m * (n + k), n + k};
        real *result = call->results + track * (n + n * n + k);
        place_moments(&g.forward, call->inputs + track * (n + n * n + k));
        linearise_again(own, g.forward.known, 0);
        copy_reals(own->output.at, call->mean + track * m, m);
        clear_matrix(own->omega, m, m), add_symmetric(own->omega, call->residual_cov + track * m * m, 1, m);
        begin_closed_form(own);
        copy_corner(own->sweep.tangents.at, own->sweep.tangents.stride, jacobian.at, jacobian.stride, m, n);
        clear_reals(own->sweep.function.known = result + n + n * n, k);
        reverse_closed_form(own, from(jacobian, 0, n));
        copy_reals(result, own->input.at, n), copy_corner(result + n, n, own->cov.at, own->cov.stride, n, n);
    }
}
