/* Factors of covariances. A factor is held by columns: row c of its `matrix` is its column c. */

/* Scratch space for factoring a matrix with the given numbers of rows and columns. */
typedef struct {
    real *left, *weights, *entries;
    real **open, **busy;
} factor_space;

static factor_space carve_factor_space(arena *a, int rows, int columns) {
    size_t count = (size_t)larger(rows, columns);
    factor_space s;
    s.left = carve_reals(a, 1, count), s.weights = carve_reals(a, 1, count), s.entries = carve_reals(a, 1, count);
    s.open = (real **)carve(a, count * sizeof(real *)), s.busy = (real **)carve(a, count * sizeof(real *));
    return s;
}

/* Some factor of the symmetric `cov`, by Cholesky with pivoting in each variable's own scale. Gives its rank. */
static int factor(matrix columns, matrix cov, int size, const factor_space *s) {
    for (int i = 0; i < size; i++) {
        s->left[i] = ROW(cov, i)[i];
        s->weights[i] = s->left[i] > 0 ? 1 / s->left[i] : 0;
    }
    for (int rank = 0; rank < size; rank++) {
        int pivot = 0;
        real best = 0;
        for (int i = 0; i < size; i++) {
            real share = s->left[i] * s->weights[i];
            pivot = share > best ? i : pivot;
            best = share > best ? share : best;
        }
        if (best <= ROUNDING) return rank;
        real scale = 1 / LIBM(sqrt)(s->left[pivot]);
        int count = 0;
        for (int k = 0; k < rank; k++) {
            s->busy[count] = ROW(columns, k), s->entries[count] = ROW(columns, k)[pivot];
            count += s->entries[count] != 0;
        }
        for (int i = 0; i < size; i += LANES) {
            vec column = only((load(ROW(cov, pivot) + i) - combine(s->busy, s->entries, count, i)) * scale, size - i);
            store(ROW(columns, rank) + i, column);
            store(s->left + i, load(s->left + i) - column * column);
        }
        s->weights[pivot] = 0;
    }
    return size;
}

#define CHOLESKY_ROWS 4                              /* that are found together */
#define SMALLEST_PIVOT (PTPE_FLOAT ? R(1e-3) : R(1e-7)) /* as a share of its variance */

/* Replace the symmetric `sum` by the Cholesky factor of sum + C C', for `count` columns C. Only the upper triangle
 * counts. Gives 0 if any pivot is too small to keep its accuracy. */
static int factor_well_conditioned(matrix sum, matrix columns, int count, int size) {
    for (int first = 0; first < size; first += CHOLESKY_ROWS) {
        const int rows = smaller(CHOLESKY_ROWS, size - first), at = first / LANES * LANES;
        const matrix block = from(sum, first, at);
        real variances[CHOLESKY_ROWS];
        multiply(block, transposed(from(columns, 0, first)), from(columns, 0, at), rows, count, size - at, 1);
        for (int i = 0; i < rows; i++) variances[i] = ROW(sum, first + i)[first + i];
        /* From here on, the block holds what the earlier columns leave, with its sign reversed. */
        multiply(block, transposed(from(sum, 0, first)), from(sum, 0, at), rows, first, size - at, -1);
        for (int i = first; i < first + rows; i++) {
            real *row = ROW(sum, i);
            const real pivot = -row[i], inverse = 1 / pivot, scale = -LIBM(sqrt)(pivot) * inverse;
            if (!(pivot > SMALLEST_PIVOT * variances[i - first])) return 0;
            for (int k = i + 1; k < first + rows; k++) {
                const real slope = row[k] * inverse;
                real *later = ROW(sum, k);
                for (int j = at; j < size; j += LANES) store(later + j, load(later + j) + slope * load(row + j));
            }
            for (int j = at; j < size; j += LANES) store(row + j, scale * load(row + j));
        }
    }
    return 1;
}

/* The squared length of each row, from row `start` on, over the given columns. */
static void row_squares(real *squares, real *const *columns, int count, int start, int rows) {
    for (int i = start / LANES * LANES; i < rows; i += LANES) {
        vec sum = ZERO;
        for (int c = 0; c < count; c++) sum += load(columns[c] + i) * load(columns[c] + i);
        store(squares + i, sum);
    }
}

/* Turn `columns` (count of them, of length `rows`, with zero padding) into a lower-triangular factor, in place.
 *
 * Column i of the result is root[i], or NULL where row i adds nothing to those above it: where its pivot is at most
 * floors[i] or, after the first `readings` rows, is rounding error beside what remains of the row once those are
 * known. Each Householder reflection maps onto the row's largest entry, so small columns keep their accuracy beside
 * huge ones, and skips the columns where the row is zero, so a triangular part costs next to nothing.
 *
 * Only the first `pivots` rows get a column. The others are reflected along with them.
 */
static void triangularise_first(real **root, matrix columns, int count, int pivots, int rows, int readings,
                                const real *floors, const factor_space *s) {
    for (int c = 0; c < count; c++) s->open[c] = ROW(columns, c);
    for (int i = 0; i < pivots; i++) {
        if (i == readings) row_squares(s->left, s->open, count, i, pivots);
        int busy = 0, place = 0, pivot = 0;
        real square = 0, largest = 0;
        for (int c = 0; c < count; c++) {
            real entry = s->open[c][i], size = entry * entry;
            if (entry == 0) continue;
            s->busy[busy] = s->open[c], s->entries[busy] = entry;
            place = size > largest ? c : place, pivot = size > largest ? busy : pivot;
            largest = size > largest ? size : largest;
            square += size, busy++;
        }
        real norm = LIBM(sqrt)(square);
        root[i] = NULL;
        const int is_rounding =
            norm <= (floors ? floors[i] : 0) || (i >= readings && square <= ROUNDING * ROUNDING * s->left[i]);
        if (is_rounding && 0 * square == 0) continue; /* an overflow stays in the result, where it is noticed */
        real entry = s->entries[pivot], sign = entry < 0 ? -1 : 1, head = entry + sign * norm;
        real scale = 1 / (norm * sign * head), *column = s->busy[pivot];
        s->entries[pivot] = head;
        for (int at = i / LANES * LANES; at < rows; at += LANES) {
            vec along = scale * combine(s->busy, s->entries, busy, at);
            for (int c = 0; c < busy; c++) store(s->busy[c] + at, load(s->busy[c] + at) - s->entries[c] * along);
            store(column + at, -sign * load(column + at));
        }
        column[i] = norm, root[i] = column;
        s->open[place] = s->open[--count];
    }
}

INLINE void triangularise(real **root, matrix columns, int count, int rows, int readings, const real *floors,
                          const factor_space *s) {
    triangularise_first(root, columns, count, rows, rows, readings, floors, s);
}

/* Write the first `count` columns of a triangularised factor, from row and column `start` on, into the lower triangle
 * of a plain square matrix. Gives whether they are finite. */
static int write_lower_columns(real *lower, real *const *root, int start, int size, int count) {
    int finite = 1;
    for (int c = 0; c < count; c++) {
        const real *column = root[start + c];
        real *to = lower + (ptrdiff_t)c * size + c;
        if (!column) {
            for (int i = c; i < size; i++, to += size) *to = 0;
            continue;
        }
        for (int i = c; i < size; i++, to += size) *to = column[start + i];
        finite &= all_finite(column + start + c, size - c);
    }
    return finite;
}

/* Likewise all of it, with zeros above the diagonal. */
static void write_lower(real *lower, real *const *root, int start, int size) {
    memset(lower, 0, sizeof(real) * (size_t)size * (size_t)size);
    write_lower_columns(lower, root, start, size, size);
}
