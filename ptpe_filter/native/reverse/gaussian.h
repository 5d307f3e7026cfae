/* The gradient against a Gaussian.
 *
 * That against its covariance, P~, is finite however singular P is, and is what a noise needs. But where P is huge in
 * one direction, P~ is tiny there, and has lost the digits that the functions' weights need. So it is held a second
 * time, as that against the factor, L~ = 2 P~ L. This goes back through the filter's own reflections, and keeps their
 * accuracy.
 */

typedef struct {
    real *mean;
    matrix cov;
    matrix factor; /* by columns */
} gaussian_gradient;

/* Of `size` variables, whose factor has that many `columns`. */
static gaussian_gradient carve_gaussian_gradient(arena *a, int size, int columns) {
    gaussian_gradient g;
    g.mean = carve_reals(a, 1, (size_t)size);
    g.cov = carve_matrix(a, size, size), g.factor = carve_matrix(a, columns, size);
    return g;
}

/* Add `cov_grad`, which is against the covariance of the first `count` variables of a Gaussian, and is overwritten. */
static void add_cov_gradient(const gaussian_gradient *g, matrix cov_grad, int count, const real *gaussian, int size) {
    add_matrix(g->cov, cov_grad, 1, count, count);
    EACH_VECTOR(i, count) EACH_ROW(row, cov_grad, count) store(row + i, only(2 * load(row + i), count - i));
    multiply(g->factor, (view){gaussian + size, 1, size}, cov_grad, count, count, count, 1);
}
