/* As pairs.h, with the other side of each pair taken cell by cell. A cell's sources share their slopes with its tap, up
 * to their reach, and their directions are sums of its variables' gains. So the products of matrices, where the time
 * goes, run over taps and variables in place of sources. */

typedef struct {
    const ptpe_cells *cells;
    real *reach;
    matrix weighted;                /* (outputs, taps): 2 W */
    matrix scales;                  /* (2, sources): of each of a source's two variables in its direction */
    matrix tap_grads, tap_sums;     /* (chunk, strip): 2 T' W, and the sum of R over each cell's sources */
    matrix dots, variable_grads; /* (variables * chunk, strip): gains' directions, and twice the gradient against it */
} cell_gradient;

static void carve_cell_gradient(cell_gradient *c, arena *a, const ptpe_function *f, const ptpe_cells *cells) {
    const ptpe_tap *last = cells->taps + cells->tap_count - 1;
    const int columns = last->place + last->size;
    int most = 0;
    for (int t = 0; t < cells->tap_count; t++) most = larger(most, cells->taps[t].variable_count);
    c->cells = cells, c->reach = carve_reals(a, 1, (size_t)f->slots);
    c->weighted = carve_matrix(a, f->output_size, columns), c->scales = carve_matrix(a, 2, f->sources);
    c->tap_grads = carve_matrix(a, PAIR_CHUNK, STRIP), c->tap_sums = carve_matrix(a, PAIR_CHUNK, STRIP);
    c->dots = carve_matrix(a, most * PAIR_CHUNK, STRIP), c->variable_grads = carve_matrix(a, most * PAIR_CHUNK, STRIP);
}

/* Fill `scales` for a term, as `sweep_unit` and `complete_sources` have made its directions. */
static void write_term_scales(const sweep *s, matrix scales, const ptpe_tap *tap, int t) {
    const ptpe_term *term = tap->terms + t;
    EACH_VECTOR(i, tap->size) for (int side = 0; side < 2; side++) {
        const int count = tap->size - i, variable = tap->variables[term->variables[side]] + i, unit = term->units[side];
        real *row = ROW(scales, side) + i;
        if (t < tap->unit_count) {
            const vec var = linear_variance(s, variable) + load(extra_variances(s) + variable);
            put(row + term->sources[0], side ? ZERO : safe_inverse_sqrt(var), count);
            continue;
        }
        const vec slope = unit < 0 ? ONE : load(unit_slopes(s) + unit + i);
        const vec scale = slope * split_scale(linear_variance(s, unit < 0 ? variable : unit + i)) / 2;
        put(row + term->sources[0], scale, count), put(row + term->sources[1], side ? -scale : scale, count);
    }
}

static void begin_cells(const sweep_gradient *g, const cell_gradient *c, matrix omega_grad) {
    ptpe_function with_cells = *g->s->f;
    sweep s = *g->s;
    const int m = with_cells.output_size;
    with_cells.cells = c->cells, s.f = &with_cells, s.reach = c->reach;
    find_reach(&s);
    for (const ptpe_tap *tap = c->cells->taps; tap < c->cells->taps + c->cells->tap_count; tap++) {
        const matrix weighted = from(c->weighted, 0, tap->place);
        multiply(weighted, as_is(omega_grad), from(s.adjoints, 0, tap->slot), m, m, tap->size, 0);
        add_matrix(weighted, weighted, 1, m, tap->size);
        for (int t = 0; t < tap->term_count; t++) write_term_scales(&s, c->scales, tap, t);
    }
}

/* The pairs with one source of each of `count` cells. Those are from `source` on, and have the given `reach`. */
static void reverse_term(const sweep_gradient *g, const cell_gradient *c, pair_tiles tiles, strip own,
                         const ptpe_term *term, int source, const real *reach, int count) {
    const int first = term->variables[0] * PAIR_CHUNK, second = term->variables[1] * PAIR_CHUNK;
    const real *first_scales = ROW(c->scales, 0) + source, *second_scales = ROW(c->scales, 1) + source;
    for (int j = 0; j < count; j++) EACH_VECTOR(i, own.width) {
        const vec x = load(ROW(c->dots, first + j) + i), y = load(ROW(c->dots, second + j) + i);
        store(ROW(tiles.rho, j) + i, first_scales[j] * x + second_scales[j] * y);
        store(ROW(tiles.grads, j) + i, reach[j] * load(ROW(c->tap_grads, j) + i));
    }
    reverse_mehler(g, tiles, own, source, count);
    for (int j = 0; j < count; j++) EACH_VECTOR(i, own.width) {
        const vec grad = load(ROW(tiles.grads, j) + i);
        add_at(ROW(c->tap_sums, j) + i, reach[j] * load(ROW(tiles.rho, j) + i), LANES);
        add_at(ROW(c->variable_grads, first + j) + i, first_scales[j] * grad, LANES);
        add_at(ROW(c->variable_grads, second + j) + i, second_scales[j] * grad, LANES);
    }
}

/* The pairs with `count` of a tap's cells, from number `cell` on. */
static void reverse_chunk(const sweep_gradient *g, const cell_gradient *c, pair_tiles tiles, strip own,
                          const ptpe_tap *tap, int cell, int count) {
    const sweep *s = g->s;
    const int m = s->f->output_size;
    const matrix weighted = from(c->weighted, 0, tap->place + cell), directions = from(s->directions, 0, own.first);
    multiply(c->tap_grads, transposed(weighted), from(s->slopes, 0, own.first), count, m, own.width, 0);
    clear_matrix(c->tap_sums, count, own.width);
    for (int v = 0; v < tap->variable_count; v++) {
        const view gains = transposed(from(s->values, 1, tap->variables[v] + cell));
        multiply(from(c->dots, v * PAIR_CHUNK, 0), gains, directions, count, s->latent, own.width, 0);
        clear_matrix(from(c->variable_grads, v * PAIR_CHUNK, 0), count, own.width);
    }
    for (int t = 0; t < tap->term_count; t++) {
        const ptpe_term *term = tap->terms + t;
        for (int half = 0; half <= (t >= tap->unit_count); half++) {
            reverse_term(g, c, tiles, own, term, term->sources[half] + cell, c->reach + term->slot + cell, count);
        }
    }
    multiply(from(g->slopes, 0, own.first), as_is(weighted), c->tap_sums, m, count, own.width, 1);
    for (int v = 0; v < tap->variable_count; v++) {
        const int slot = tap->variables[v] + cell;
        const matrix grads = from(c->variable_grads, v * PAIR_CHUNK, 0);
        add_to_directions(g, own, from(s->values, 1, slot), from(g->axis_gains, 0, slot), grads, count);
    }
}

static void reverse_cells(const sweep_gradient *g, const cell_gradient *c, pair_tiles tiles, strip own) {
    for (const ptpe_tap *tap = c->cells->taps; tap < c->cells->taps + c->cells->tap_count; tap++) {
        for (int cell = 0; cell < tap->size; cell += PAIR_CHUNK) {
            reverse_chunk(g, c, tiles, own, tap, cell, smaller(PAIR_CHUNK, tap->size - cell));
        }
    }
}
