/* From the gradient against a triangular factor to that against its covariance. Both factors are held by columns. */

#define LEAST_PIVOT_SHARE R(1e-5) /* of its variance, so that `reverse_factor` loses at most five digits to a pivot */

static int is_well_conditioned(matrix factor, int size) {
    for (int i = 0; i < size; i++) {
        real variance = 0;
        for (int c = 0; c <= i; c++) variance += ROW(factor, c)[i] * ROW(factor, c)[i];
        if (!(ROW(factor, i)[i] * ROW(factor, i)[i] > LEAST_PIVOT_SHARE * variance + SQUARABLE)) return 0;
    }
    return 1;
}

/* Fill `cov_grad` by undoing Cholesky's eliminations, from the last to the first. A zero pivot has none to undo. */
static void reverse_factor(matrix cov_grad, matrix factor, matrix factor_grad, int size) {
    clear_matrix(cov_grad, size, size);
    for (int c = size - 1; c >= 0; c--) {
        const real *column = ROW(factor, c), *grad = ROW(factor_grad, c);
        if (column[c] == 0) continue;
        const real half_over = 1 / (2 * column[c]);
        const int rest = size - c - 1;
        real *row = ROW(cov_grad, c);
        for (int i = c + 1; i < size; i++) {
            row[i] = (grad[i] - 2 * dot(ROW(cov_grad, i) + c + 1, column + c + 1, rest)) * half_over;
            ROW(cov_grad, i)[c] = row[i];
        }
        row[c] = (grad[c] - 2 * dot(row + c + 1, column + c + 1, rest)) * half_over;
    }
}
