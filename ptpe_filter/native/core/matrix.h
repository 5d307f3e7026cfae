/* Matrix products. */

#define TILE_ROWS 6
#define TILE_SUMS (REGISTERS * 3 / 4) /* the vectors of a tile of the result, which stay in registers */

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
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = add ? R(add) * load(ROW(c, i) + j * LANES) : ZERO;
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
    const int most = smaller(TILE_ROWS, TILE_SUMS / vectors);
    for (int count; rows; rows -= count, c.at += count * c.stride, a.at += count * a.row) {
        count = rows > most && rows < most + 3 ? smaller(most, 4) : smaller(rows, most); /* no thin last tile */
        if (count == 1) multiply_tile(c, a, b, depth, add, 1, vectors);
        else if (count == 2) multiply_tile(c, a, b, depth, add, 2, vectors);
        else if (count == 3 || most == 3) multiply_tile(c, a, b, depth, add, 3, vectors);
        else if (count == 4 || most == 4) multiply_tile(c, a, b, depth, add, 4, vectors);
        else if (count == 5) multiply_tile(c, a, b, depth, add, 5, vectors);
        else multiply_tile(c, a, b, depth, add, 6, vectors);
        if (rows == count) break;
    }
}

/* c = a b + add c, for a (rows, depth), b (depth, columns) and an `add` of 0, 1 or -1. It runs on to the end of the
 * last vector. */
static void multiply(matrix c, view a, matrix b, int rows, int depth, int columns, int add) {
    const int most = LANES == 1 ? 2 : smaller(4, TILE_SUMS / larger(1, smaller(rows, TILE_ROWS)));
    for (int j = 0, left = padded(columns) / LANES, count; left; j += count * LANES, left -= count) {
        count = left == most + 1 && left > 3 ? most - 1 : smaller(left, most); /* no thin last panel */
        const matrix out = from(c, 0, j), right = from(b, 0, j);
        if (count == 1) multiply_panel(out, a, right, rows, depth, add, 1);
        else if (count == 2 || LANES == 1) multiply_panel(out, a, right, rows, depth, add, 2);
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

static int all_finite(const real *values, ptrdiff_t count) {
    if (count < LANES) {
        int finite = 1;
        for (ptrdiff_t i = 0; i < count; i++) finite &= 0 * values[i] == 0;
        return finite;
    }
    mask faults = 0 * load(values + count - LANES) != 0;
    for (ptrdiff_t i = 0; i + LANES < count; i += LANES) faults |= 0 * load(values + i) != 0;
    return !lane_bits(faults);
}
