/* The covariance of the residuals, pair by pair of sources, where each source is its own tap. */

#define PAIR_ROWS (LANES > 1 ? 4 : 2)

/* For each panel, how many of the latent variables its directions use. */
static void find_depths(const sweep *s, int *depths) {
    for (int j = 0; j < s->f->sources; j += PANEL) {
        depths[j / PANEL] = rows_in_use(from(s->directions, 0, j), s->latent, PANEL);
    }
}

/* Rows `i` to `i + PAIR_ROWS` of the panel of R that starts at column `j`, from the first `orders` orders. */
INLINE void pair_block(matrix tile, const sweep *s, int i, int j, int depth, const int orders) {
    vec rho[PAIR_ROWS][2], sum[PAIR_ROWS][2];
    UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) rho[p / 2][p % 2] = sum[p / 2][p % 2] = ZERO;
    const real *direction = s->directions.at;
    for (int c = 0; c < depth; c++, direction += s->directions.stride) {
        const vec right[2] = {load(direction + j), load(direction + j + LANES)};
        UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) rho[p / 2][p % 2] += direction[i + p / 2] * right[p % 2];
    }
    UNROLL for (int k = orders - 1; k >= 0; k--) {
        const real *a = ROW(s->orders, k), share = i >= j ? R(0.5) : 1; /* the diagonal blocks are counted twice */
        const vec right[2] = {share * load(a + j), share * load(a + j + LANES)};
        UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) {
            vec term = a[i + p / 2] * right[p % 2];
            sum[p / 2][p % 2] = k == orders - 1 ? term : sum[p / 2][p % 2] * rho[p / 2][p % 2] + term;
        }
    }
    UNROLL for (int p = 0; p < 2 * PAIR_ROWS; p++) {
        store(ROW(tile, p / 2) + p % 2 * LANES, sum[p / 2][p % 2] * (rho[p / 2][p % 2] * rho[p / 2][p % 2]));
    }
}

/* Rows `start` to `start + count` of the panel at column `j`, of the covariance's upper half. */
static void write_pair_tile(matrix tile, const sweep *sources, const int *depths, int start, int count, int j) {
    const sweep s = *sources; /* a copy that the stores cannot alias */
    const int orders = j < s.f->unit_sources ? s.top - 1 : 1; /* products stop at order 2 */
    for (int i = start; i < start + count; i += PAIR_ROWS, tile.at += PAIR_ROWS * tile.stride) {
        const int depth = smaller(depths[i / PANEL], depths[j / PANEL]);
        if (orders == 1) pair_block(tile, &s, i, j, depth, 1);
        else if (orders == USUAL_TOP - 1) pair_block(tile, &s, i, j, depth, USUAL_TOP - 1);
        else pair_block(tile, &s, i, j, depth, orders);
    }
}
