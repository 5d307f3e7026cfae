/* T R T' summed over pairs of sources, a panel of R at a time. It costs the square of their number. */

#define PANEL (2 * LANES) /* columns of R at a time; sources are padded to this */
#define PAIR_ROWS (LANES > 1 ? 4 : 2)
#define CHUNK 64 /* rows of R between products with a dense T */
#define SPARSE 4 /* T counts as sparse, as in a recurrent cell, if at most one entry in this many is not zero */

typedef struct {
    matrix tile, across;
    int *depths;          /* for each panel, how many of the latent variables its directions use */
    int *starts, *places; /* a sparse T, row by row */
    real *entries, **rows;
} pair_space;

INLINE int sparse_limit(const ptpe_function *f) {
    return f->output_size < 8 ? 0 : f->sources / SPARSE * f->output_size;
}

static pair_space carve_pair_space(arena *a, const ptpe_function *f) {
    const size_t limit = (size_t)sparse_limit(f);
    pair_space p;
    p.tile = carve_matrix(a, limit ? f->sources : smaller(CHUNK, f->sources), PANEL);
    p.across = carve_matrix(a, f->output_size > LANES || limit ? f->sources : 0, f->output_size);
    p.depths = (int *)carve(a, sizeof(int) * (size_t)(f->sources / PANEL));
    p.starts = (int *)carve(a, sizeof(int) * ((size_t)f->output_size + 1));
    p.places = (int *)carve(a, sizeof(int) * (limit + LANES)), p.entries = carve_reals(a, 1, limit + LANES);
    p.rows = (real **)carve(a, limit ? sizeof(real *) * (size_t)f->sources : 0);
    return p;
}

/* Gives whether T is sparse, and if so lists its entries. */
static int list_entries(const sweep *s, const pair_space *p) {
    const int limit = sparse_limit(s->f);
    int count = 0;
    for (int o = 0; limit && o < s->f->output_size; o++) {
        const real *row = ROW(s->slopes, o);
        p->starts[o] = count;
        EACH_VECTOR(i, s->f->sources) {
            for (unsigned lanes = lane_bits(load(row + i) != 0); lanes; lanes &= lanes - 1) {
                const int place = i + lowest_bit(lanes);
                p->places[count] = place, p->entries[count++] = row[place];
            }
            if (count > limit) return 0;
        }
    }
    p->starts[s->f->output_size] = count;
    return limit > 0;
}

/* The belief's factor is triangular, so a value that reads only the first states has gains that end in zeros. */
static void find_depths(const sweep *s, int *depths) {
    for (int j = 0; j < s->f->sources; j += PANEL) {
        const real *row = ROW(s->directions, s->latent - 1) + j;
        int depth = s->latent;
        for (; depth > 1 && !lane_bits(load(row) != 0) && !lane_bits(load(row + LANES) != 0); depth--)
            row -= s->directions.stride;
        depths[j / PANEL] = depth;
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

/* Rows `start` to `start + count` of the panel of R at column `j`. */
static void write_tile(matrix tile, const sweep *sources, const int *depths, int start, int count, int j) {
    const sweep s = *sources; /* a copy that the stores cannot alias */
    const int orders = j < s.f->unit_sources ? s.top - 1 : 1; /* products stop at order 2 */
    for (int i = start; i < start + count; i += PAIR_ROWS, tile.at += PAIR_ROWS * tile.stride) {
        const int depth = smaller(depths[i / PANEL], depths[j / PANEL]);
        if (orders == 1) pair_block(tile, &s, i, j, depth, 1);
        else if (orders == USUAL_TOP - 1) pair_block(tile, &s, i, j, depth, USUAL_TOP - 1);
        else pair_block(tile, &s, i, j, depth, orders);
    }
}

/* Add the sparse T times the first `height` rows of the tile to a panel. */
static void add_sparse_panel(matrix panel, const pair_space *p, int rows, int height) {
    for (int o = 0; o < rows; o++) {
        vec sums[4] = {load(ROW(panel, o)), load(ROW(panel, o) + LANES), ZERO, ZERO};
        for (int k = p->starts[o], end = p->starts[o + 1]; k < end && p->places[k] < height; k++) {
            const real *row = p->tile.at + (ptrdiff_t)p->places[k] * PANEL;
            const vec left = sums[2] + p->entries[k] * load(row), right = sums[3] + p->entries[k] * load(row + LANES);
            sums[2] = sums[0], sums[3] = sums[1], sums[0] = left, sums[1] = right; /* two chains, in turns */
        }
        store(ROW(panel, o), sums[0] + sums[2]), store(ROW(panel, o) + LANES, sums[1] + sums[3]);
    }
}

/* half = `partial` T', or its transpose. */
static void close_with_slopes(matrix half, matrix partial, const sweep *s, const pair_space *p, int sparse) {
    const int m = s->f->output_size, sources = s->f->sources;
    if (sparse) {
        transpose(p->across, partial, m, sources);
        for (int o = 0; o < m; o++) {
            const int start = p->starts[o], count = p->starts[o + 1] - start;
            for (int k = 0; k < count; k++) p->rows[k] = ROW(p->across, p->places[start + k]);
            EACH_VECTOR(i, m) store(ROW(half, o) + i, combine(p->rows, p->entries + start, count, i));
        }
    } else if (m > LANES) {
        transpose(p->across, s->slopes, m, sources);
        multiply(half, as_is(partial), p->across, m, sources, m, 0);
    } else {
        for (int o = 0; o < m; o++) {
            for (int q = 0; q < m; q++) {
                vec sum = ZERO;
                EACH_VECTOR(i, sources) sum += load(ROW(partial, o) + i) * load(ROW(s->slopes, q) + i);
                ROW(half, o)[q] = lane_sum(sum);
            }
        }
    }
}

/* Add T U to `partial`, for U the upper half of the symmetric R. */
static void sum_pairs(matrix partial, const sweep *s, const pair_space *p, int sparse) {
    const int m = s->f->output_size;
    find_depths(s, p->depths);
    for (int j = 0; j < s->f->sources; j += PANEL) {
        for (int start = 0, count; start < j + PANEL; start += count) {
            count = sparse ? j + PANEL : smaller(CHUNK, j + PANEL - start);
            write_tile(p->tile, s, p->depths, start, count, j);
            if (sparse) add_sparse_panel(from(partial, 0, j), p, m, count);
            else multiply(from(partial, 0, j), as_is(from(s->slopes, 0, start)), p->tile, m, count, PANEL, 1);
        }
    }
}
