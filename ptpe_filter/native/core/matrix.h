/* Matrix products and factors. A factor is held by columns: row c of its `matrix` is its column c. */

#define TILE_ROWS 6
#define TILE_VECTORS (PTPE_VECTOR_BYTES == 64 ? 4 : 2)

/* A matrix that is read one number at a time, so that it can be transposed or unpadded at no cost. */
typedef struct {
    const real *at;
    ptrdiff_t row, column;
} view;

INLINE view as_is(matrix m) { return (view){m.at, m.stride, 1}; }
INLINE view transposed(matrix m) { return (view){m.at, 1, m.stride}; }

INLINE void copy_matrix(matrix to, matrix source, int rows, int columns) {
    for (int i = 0; i < rows; i++) copy(ROW(to, i), ROW(source, i), columns);
}

INLINE void multiply_tile(matrix c, view a, matrix b, int depth, int add, const int rows, const int vectors) {
    vec sums[TILE_ROWS][4];
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = add ? load(ROW(c, i) + j * LANES) : ZERO;
    }
    for (int k = 0; k < depth; k++) {
        vec right[4];
        UNROLL for (int j = 0; j < vectors; j++) right[j] = load(ROW(b, k) + j * LANES);
        UNROLL for (int i = 0; i < rows; i++) {
            real left = a.at[i * a.row + k * a.column];
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += left * right[j];
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        UNROLL for (int j = 0; j < vectors; j++) store(ROW(c, i) + j * LANES, sums[i][j]);
    }
}

INLINE void multiply_panel(matrix c, view a, matrix b, int rows, int depth, int add, const int vectors) {
    for (int count; rows; rows -= count, c.at += count * c.stride, a.at += count * a.row) {
        count = rows > TILE_ROWS && rows < TILE_ROWS + 3 ? 4 : smaller(rows, TILE_ROWS); /* no thin last tile */
        switch (count) {
        case 1: multiply_tile(c, a, b, depth, add, 1, vectors); break;
        case 2: multiply_tile(c, a, b, depth, add, 2, vectors); break;
        case 3: multiply_tile(c, a, b, depth, add, 3, vectors); break;
        case 4: multiply_tile(c, a, b, depth, add, 4, vectors); break;
        case 5: multiply_tile(c, a, b, depth, add, 5, vectors); break;
        default: multiply_tile(c, a, b, depth, add, 6, vectors);
        }
        if (rows == count) break;
    }
}

/* c = a b, or c += a b, for a (rows, depth) and b (depth, columns). It runs on to the end of the last vector. */
static void multiply(matrix c, view a, matrix b, int rows, int depth, int columns, int add) {
    for (int j = 0, left = padded(columns) / LANES, count; left; j += count * LANES, left -= count) {
        count = left == TILE_VECTORS + 1 && left > 3 ? 3 : smaller(left, TILE_VECTORS);
        matrix out = from(c, 0, j), right = from(b, 0, j);
        if (count == 1) multiply_panel(out, a, right, rows, depth, add, 1);
        else if (count == 2 || TILE_VECTORS == 2) multiply_panel(out, a, right, rows, depth, add, 2);
        else if (count == 3) multiply_panel(out, a, right, rows, depth, add, 3);
        else multiply_panel(out, a, right, rows, depth, add, 4);
    }
}

/* It runs on to the end of the last vector of each row of `to`. */
static void transpose(matrix to, matrix source, int rows, int columns) {
#if PTPE_VECTOR_BYTES == 64 && !PTPE_FLOAT
    const __m512i even = _mm512_set_epi64(14, 12, 10, 8, 6, 4, 2, 0), odd = _mm512_set_epi64(15, 13, 11, 9, 7, 5, 3, 1);
    for (int o = 0; o < rows; o += 8) {
        for (int i = 0; i < columns; i += 8) { /* three rounds of dealing out even and odd lanes */
            vec a[8], b[8];
            UNROLL for (int k = 0; k < 8; k++) a[k] = load(ROW(source, smaller(o + k, rows - 1)) + i);
            UNROLL for (int round = 0; round < 3; round++) {
                UNROLL for (int k = 0; k < 8; k++) b[k] =
                    _mm512_permutex2var_pd(a[k % 4 * 2], k < 4 ? even : odd, a[k % 4 * 2 + 1]);
                UNROLL for (int k = 0; k < 8; k++) a[k] = b[k];
            }
            UNROLL for (int k = 0; k < 8; k++) {
                if (i + k < columns) store(ROW(to, i + k) + o, a[k]);
            }
        }
    }
#else
    for (int i = 0; i < columns; i++) {
        for (int o = 0; o < rows; o++) ROW(to, i)[o] = ROW(source, o)[i];
    }
#endif
}

/* The sum of weights[k] times the vector at rows[k] + at, in four chains so that additions overlap. */
INLINE vec combine(real *const *rows, const real *weights, int count, int at) {
    vec sums[4] = {ZERO, ZERO, ZERO, ZERO};
    int k = 0;
    for (; k + 4 <= count; k += 4) {
        UNROLL for (int i = 0; i < 4; i++) sums[i] += weights[k + i] * load(rows[k + i] + at);
    }
    for (; k < count; k++) sums[0] += weights[k] * load(rows[k] + at);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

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

/* Cholesky in place, leaving the columns in the rows. Gives 0 if any pivot is too small to keep its accuracy. */
static int factor_well_conditioned(matrix cov, int size, const factor_space *s) {
    for (int i = 0; i < size; i++) {
        real *row = ROW(cov, i);
        const real start = row[i];
        const int at = i / LANES * LANES;
        for (int k = 0; k < i; k++) s->entries[k] = -ROW(cov, k)[i];
        multiply(from(cov, i, at), (view){s->entries, 0, 1}, from(cov, 0, at), 1, i, size - at, 1);
        if (!(row[i] > (PTPE_FLOAT ? R(1e-3) : R(1e-7)) * start)) return 0;
        const real scale = 1 / LIBM(sqrt)(row[i]);
        for (int j = at; j < size; j += LANES) store(row + j, scale * load(row + j));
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
 */
static void triangularise(real **root, matrix columns, int count, int rows, int readings, const real *floors,
                          const factor_space *s) {
    for (int c = 0; c < count; c++) s->open[c] = ROW(columns, c);
    for (int i = 0; i < rows; i++) {
        if (i == readings) row_squares(s->left, s->open, count, i, rows);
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

/* Write rows and columns `start` to `start + size` of a triangularised factor as a plain square matrix. */
static void write_lower(real *lower, real *const *root, int start, int size) {
    memset(lower, 0, sizeof(real) * (size_t)size * (size_t)size);
    for (int c = 0; c < size; c++) {
        const real *column = root[start + c];
        for (int i = c; column && i < size; i++) lower[(ptrdiff_t)i * size + c] = column[start + i];
    }
}

static int all_finite(const real *values, ptrdiff_t count) {
    vec sum = ZERO;
    ptrdiff_t i = 0;
    for (; i + LANES <= count; i += LANES) sum += 0 * load(values + i);
    real total = lane_sum(sum);
    for (; i < count; i++) total += 0 * values[i];
    return total == 0;
}
