/* Sums, since a value that is used twice gets the sum of two gradients. None of these touches what follows its numbers,
 * unless it says so. */

INLINE void add_at(real *to, vec v, int count) { store(to, load(to) + only(v, count)); }

/* to += scale x */
INLINE void add_scaled(real *to, const real *x, real scale, int count) {
    EACH_VECTOR(i, count) add_at(to + i, scale * load(x + i), count - i);
}

/* Likewise, for an array that nothing may run on past. */
static void add_reals(real *to, const real *x, real scale, int count) {
    for (int i = 0; i < count; i++) to[i] += scale * x[i];
}

static void add_matrix(matrix to, matrix x, real scale, int rows, int columns) {
    for (int i = 0; i < rows; i++) add_scaled(ROW(to, i), ROW(x, i), scale, columns);
}

/* to += scale (x + x') / 2, for a plain matrix x (n, n). */
static void add_symmetric(matrix to, const real *x, real scale, int n) {
    for (ptrdiff_t i = 0; i < n; i++) {
        for (ptrdiff_t j = 0; j < n; j++) ROW(to, i)[j] += scale * (x[i * n + j] + x[j * n + i]) / 2;
    }
}

/* These two run on to the end of the last vector. */
static void clear_matrix(matrix m, int rows, int columns) {
    for (int i = 0; i < rows; i++) clear(ROW(m, i), columns);
}

static void keep_finite(matrix m, int rows, int columns) {
    EACH_ROW(row, m, rows) EACH_VECTOR(i, columns) store(row + i, finite_part(load(row + i)));
}

/* The sum over the rows of a b, for a vector of columns of each. */
INLINE vec column_dots(matrix a, matrix b, int rows) {
    vec sum = ZERO;
    for (int c = 0; c < rows; c++) sum += load(ROW(a, c)) * load(ROW(b, c));
    return sum;
}

/* What has no gradient passes none on, even where its slope is not finite. */
INLINE vec chain(vec grad, vec slope) { return choose(grad != 0, grad * slope, ZERO); }
