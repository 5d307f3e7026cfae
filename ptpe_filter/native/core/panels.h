/* T R T', as T U T' and its transpose. U is the upper half of the symmetric R, and is made a panel of columns at a
 * time. It costs the square of the number of taps. */

#define CHUNK 64 /* rows of R between products with a dense T */

typedef struct {
    matrix tile;            /* of U */
    matrix partial, across; /* T U, and a transpose. With a dense T they hold one panel. */
    int *starts, *places;   /* a sparse T, row by row */
    real *entries, **rows;
    int *depths;
    cell_space cells;
} panel_space;

static void carve_panel_space(panel_space *p, arena *a, const ptpe_function *f) {
    const size_t limit = (size_t)f->sparse_limit;
    const int m = f->output_size, width = limit ? f->tap_columns : PANEL;
    p->tile = carve_matrix(a, limit ? f->tap_columns : smaller(CHUNK, f->tap_columns), PANEL);
    p->partial = carve_matrix(a, m, width), p->across = carve_matrix(a, width, m);
    p->starts = (int *)carve(a, sizeof(int) * ((size_t)m + 1));
    p->places = (int *)carve(a, sizeof(int) * (limit + LANES)), p->entries = carve_reals(a, 1, limit + LANES);
    p->rows = (real **)carve(a, sizeof(real *) * (size_t)width);
    if (has_cells(f)) p->cells = carve_cell_space(a, f);
    else p->depths = (int *)carve(a, sizeof(int) * (size_t)(f->sources / PANEL));
}

/* Gives whether T is sparse, and if so lists its entries. */
static int list_entries(const sweep *s, const panel_space *p) {
    const int limit = s->f->sparse_limit;
    int count = 0;
    for (int o = 0; limit && o < s->f->output_size; o++) {
        const real *row = ROW(s->slopes, o);
        p->starts[o] = count;
        EACH_VECTOR(i, s->f->tap_columns) {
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

static void write_tile(const sweep *s, const panel_space *p, int start, int count, int j) {
    if (has_cells(s->f)) write_cell_tile(p->tile, s, &p->cells, start, count, j);
    else write_pair_tile(p->tile, s, p->depths, start, count, j);
}

/* Start the panel of T U at column `j` with what the `lone` variances add to the diagonal of U. */
static void start_panel(matrix panel, const sweep *s, const real *lone, int j) {
    EACH_VECTOR(i, PANEL) {
        const vec half = R(0.5) * load(lone + j + i);
        scale_gains(from(panel, 0, i), from(s->slopes, 0, j + i), half, s->f->output_size, LANES);
    }
}

/* Add the sparse T times the first `height` rows of the tile to a panel. */
static void add_sparse_panel(matrix panel, const panel_space *p, int rows, int height) {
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

static void sum_sparse(matrix half, const sweep *s, const real *lone, const panel_space *p) {
    const int m = s->f->output_size;
    for (int j = 0; j < s->f->tap_columns; j += PANEL) {
        write_tile(s, p, 0, j + PANEL, j);
        start_panel(from(p->partial, 0, j), s, lone, j);
        add_sparse_panel(from(p->partial, 0, j), p, m, j + PANEL);
    }
    transpose(p->across, p->partial, m, s->f->tap_columns);
    for (int o = 0; o < m; o++) {
        const int start = p->starts[o], count = p->starts[o + 1] - start;
        for (int k = 0; k < count; k++) p->rows[k] = ROW(p->across, p->places[start + k]);
        EACH_VECTOR(i, m) store(ROW(half, o) + i, combine(p->rows, p->entries + start, count, i));
    }
}

static void sum_dense(matrix half, const sweep *s, const real *lone, const panel_space *p) {
    const int m = s->f->output_size;
    for (int j = 0; j < s->f->tap_columns; j += PANEL) {
        start_panel(p->partial, s, lone, j);
        for (int start = 0; start < j + PANEL; start += CHUNK) {
            const int count = smaller(CHUNK, j + PANEL - start);
            write_tile(s, p, start, count, j);
            multiply(p->partial, as_is(from(s->slopes, 0, start)), p->tile, m, count, PANEL, 1);
        }
        transpose(p->across, from(s->slopes, 0, j), m, PANEL);
        multiply(half, as_is(p->partial), p->across, m, PANEL, m, j > 0);
    }
}

/* `room` has a number for each tap. */
static void sum_panels(matrix omega, const sweep *s, const panel_space *p, real *room) {
    if (has_cells(s->f)) gather_blocks(s, &p->cells);
    else find_depths(s, p->depths);
    const real *lone = at_taps(s, s->lone, 1, room);
    if (list_entries(s, p)) sum_sparse(omega, s, lone, p);
    else sum_dense(omega, s, lone, p);
    add_transpose(omega, s->f->output_size);
}
