/* The covariance of the residuals at the taps, a block of cells against another. program/cells.py finds the cells.
 *
 * With rho the correlations of the variables, a unit's coefficients a_k and a product's b, two terms' covariance is
 *     units of x and y:           the sum over k of a_k a_k' rho_xy^k
 *     unit of x, product of y z:  a_2 b rho_xy rho_xz
 *     products of w x and y z:    b b' (rho_wy rho_xz + rho_wz rho_xy) / 2
 */

#define BLOCK (LANES >= 8 ? LANES : PANEL) /* cells in a block; each tap is padded to this */
#define BLOCK_ROWS (BLOCK < 8 ? BLOCK : 8)  /* those whose sums stay in registers */

typedef struct {
    const ptpe_tap *tap; /* NULL for a block that only pads */
    matrix directions;   /* (latent, variables, BLOCK) */
    real *coefficients;  /* (terms, top - 1, BLOCK), times the term's reach */
    int *depths;         /* for each variable, how many latent variables its directions use */
} cell_block;

typedef struct {
    cell_block *blocks;
    real *directions, *coefficients;
    int *depths;
    real *deviations; /* (variables, BLOCK) for one block */
    matrix gram;      /* rho between the variables of two blocks */
} cell_space;

static cell_space carve_cell_space(arena *a, const ptpe_function *f) {
    size_t variables = 0, terms = 0;
    int most = 0;
    for (const ptpe_tap *tap = f->cells->taps; tap < f->cells->taps + f->cells->tap_count; tap++) {
        const int blocks = (tap->size + BLOCK - 1) / BLOCK;
        variables += (size_t)(blocks * tap->variable_count), terms += (size_t)(blocks * tap->term_count);
        most = larger(most, tap->variable_count);
    }
    cell_space c;
    c.blocks = (cell_block *)carve(a, sizeof(cell_block) * (size_t)(f->tap_columns / BLOCK));
    c.directions = carve_reals(a, variables * (size_t)f->latent, BLOCK);
    c.coefficients = carve_reals(a, terms * (size_t)(f->order + 1), BLOCK);
    c.depths = (int *)carve(a, sizeof(int) * variables), c.deviations = carve_reals(a, (size_t)most, BLOCK);
    c.gram = carve_matrix(a, most * BLOCK, most * BLOCK);
    return c;
}

/* Sweep back from all taps at once. Each is set to 1 when its turn comes, which ends the paths through it. */
static void find_reach(const sweep *s) {
    const ptpe_function *f = s->f;
    const ptpe_tap *tap = f->cells->taps + f->cells->tap_count;
    const adjoints w = {{s->reach, 1}, 1, PTPE_LEVEL_NONLINEAR, 0};
    clear(s->reach, f->slots);
    for (const ptpe_op *op = f->ops + f->op_count - 1; op > f->ops; op--) {
        while (tap > f->cells->taps && tap[-1].slot >= op->out) {
            tap--;
            EACH_VECTOR(i, tap->size) put(s->reach + tap->slot + i, ONE, tap->size - i);
        }
        if (op->kind == PTPE_UNIT || op->kind == PTPE_PRODUCT || op->kind == PTPE_ADD) pass_back_op(s, &w, op);
    }
}

/* A row of one number for each source, as one for each tap: their sum, each times its reach, or `squared` reach. The
 * result may lie in `room`. */
static const real *at_taps(const sweep *s, const real *by_source, int squared, real *room) {
    if (!has_cells(s->f)) return by_source;
    const ptpe_cells *cells = s->f->cells;
    clear(room, s->f->tap_columns);
    for (const ptpe_tap *tap = cells->taps; tap < cells->taps + cells->tap_count; tap++) {
        EACH_VECTOR(i, tap->size) {
            vec sum = ZERO;
            for (int t = 0; t < tap->term_count; t++) {
                const ptpe_term *term = tap->terms + t;
                const vec reach = load(s->reach + term->slot + i);
                vec value = load(by_source + term->sources[0] + i);
                if (t >= tap->unit_count) value += load(by_source + term->sources[1] + i);
                sum += (squared ? reach * reach : reach) * value;
            }
            store(room + tap->place + i, only(sum, tap->size - i));
        }
    }
    return room;
}

/* Fill a vector of a block from its lane `lane` on, which is cell `cell` of its tap. */
static void gather_cells(const sweep *s, const cell_block *block, real *deviations, int lane, int cell) {
    const ptpe_tap *tap = block->tap;
    const int count = tap->size - cell, at = count > 0 ? cell : 0, orders = s->top - 1;
    for (int v = 0; v < tap->variable_count; v++) {
        const matrix gains = from(s->values, 1, tap->variables[v] + at);
        const matrix directions = from(block->directions, 0, v * BLOCK + lane);
        const vec var = column_squares(gains, s->latent) + load(extra_variances(s) + tap->variables[v] + at);
        const vec over = safe_inverse_sqrt(var);
        for (int c = 0; c < s->latent; c++) store(ROW(directions, c), only(over * load(ROW(gains, c)), count));
        store(deviations + v * BLOCK + lane, var * over);
    }
    for (int t = 0; t < tap->term_count; t++) {
        const ptpe_term *term = tap->terms + t;
        real *to = block->coefficients + t * orders * BLOCK + lane;
        vec scale = load(s->reach + term->slot + at);
        if (t < tap->unit_count) {
            for (int k = 0; k < orders; k++) {
                store(to + k * BLOCK, only(scale * load(ROW(s->orders, k) + term->sources[0] + at), count));
            }
            continue;
        }
        for (int side = 0; side < 2; side++) {
            scale *= load(deviations + term->variables[side] * BLOCK + lane);
            if (term->units[side] >= 0) scale *= load(unit_slopes(s) + term->units[side] + at);
        }
        store(to, only(root_of(2) * scale, count));
    }
}

/* Gather what a forward sweep has found, block by block. */
static void gather_blocks(const sweep *s, const cell_space *c) {
    const ptpe_cells *cells = s->f->cells;
    cell_block next = {NULL, {c->directions, 0}, c->coefficients, c->depths};
    find_reach(s);
    c->blocks[s->f->tap_columns / BLOCK - 1].tap = NULL;
    for (const ptpe_tap *tap = cells->taps; tap < cells->taps + cells->tap_count; tap++) {
        next.tap = tap, next.directions.stride = tap->variable_count * BLOCK;
        for (int cell = 0; cell < tap->size; cell += BLOCK) {
            EACH_VECTOR(lane, BLOCK) gather_cells(s, &next, c->deviations, lane, cell + lane);
            for (int v = 0; v < tap->variable_count; v++) {
                next.depths[v] = rows_in_use(from(next.directions, 0, v * BLOCK), s->latent, BLOCK);
            }
            c->blocks[(tap->place + cell) / BLOCK] = next;
            next.directions = from(next.directions, s->latent, 0), next.depths += tap->variable_count;
            next.coefficients += tap->term_count * (s->top - 1) * BLOCK;
        }
    }
}

/* Of a block with itself, the part below the diagonal is the transpose of the rest. */
static void write_gram(matrix gram, const cell_block *left, const cell_block *right) {
    const int rows = left->tap->variable_count, columns = right->tap->variable_count;
    for (int x = 0; x < rows; x++) {
        const int first = left == right ? x : 0;
        int deepest = 0;
        for (int y = first; y < columns; y++) deepest = larger(deepest, right->depths[y]);
        multiply(from(gram, x * BLOCK, first * BLOCK), transposed(from(left->directions, 0, x * BLOCK)),
                 from(right->directions, 0, first * BLOCK), BLOCK, smaller(left->depths[x], deepest),
                 (columns - first) * BLOCK, 0);
        if (first) transpose(from(gram, x * BLOCK, 0), from(gram, 0, x * BLOCK), first * BLOCK, BLOCK);
    }
}

#define EACH_BLOCK_ROW(i) UNROLL for (int i = 0; i < BLOCK_ROWS; i++)
#define RHO(i, x, y) load(ROW(gram, (x) * BLOCK + (i)) + (y) * BLOCK)

/* Add `share` of the covariance of two units, whose coefficients are `left` by row and `right` by lane. */
INLINE void add_units(vec *sums, matrix gram, int x, int y, const real *left, const real *right, real share,
                      const int orders) {
    vec rights[MOST_TERMS];
    rights[orders - 1] = share * load(right + (orders - 1) * BLOCK);
    UNROLL for (int k = 0; k < orders - 1; k++) rights[k] = share * load(right + k * BLOCK);
    EACH_BLOCK_ROW(i) {
        const vec rho = RHO(i, x, y);
        vec sum = left[(orders - 1) * BLOCK + i] * rights[orders - 1];
        UNROLL for (int k = orders - 2; k >= 0; k--) sum = sum * rho + left[k * BLOCK + i] * rights[k];
        sums[i] += sum * (rho * rho);
    }
}

/* The covariance of BLOCK_ROWS cells from `row` on, against a vector of cells from `lane` on. Of a block with itself it
 * gives a half, which makes the whole when added to its transpose. So each two terms meet only once. */
INLINE void write_cell_rows(matrix to, matrix gram, const cell_block *left, const cell_block *right, int row, int lane,
                            const int orders) {
    vec sums[BLOCK_ROWS];
    EACH_BLOCK_ROW(i) sums[i] = ZERO;
    gram = from(gram, row, lane);
    for (int p = 0; p < left->tap->term_count; p++) {
        const real *a = left->coefficients + p * orders * BLOCK + row;
        const int w = left->tap->terms[p].variables[0], x = left->tap->terms[p].variables[1];
        for (int q = left == right ? p : 0; q < right->tap->term_count; q++) {
            const real *b = right->coefficients + q * orders * BLOCK + lane;
            const real share = left == right && q == p ? R(0.5) : 1;
            const int y = right->tap->terms[q].variables[0], z = right->tap->terms[q].variables[1];
            const int units = (p < left->tap->unit_count) + (q < right->tap->unit_count);
            if (units == 2) {
                add_units(sums, gram, w, y, a, b, share, orders);
            } else if (units == 1) { /* a unit names its variable twice */
                EACH_BLOCK_ROW(i) sums[i] += a[i] * load(b) * (RHO(i, w, y) * RHO(i, x, z));
            } else {
                const vec half = share / 2 * load(b);
                EACH_BLOCK_ROW(i) sums[i] += a[i] * half * (RHO(i, w, y) * RHO(i, x, z) + RHO(i, w, z) * RHO(i, x, y));
            }
        }
    }
    EACH_BLOCK_ROW(i) store(ROW(to, row + i) + lane, sums[i]);
}

static void write_block(matrix to, const cell_space *c, int i, int j, int orders) {
    const cell_block *left = c->blocks + i, *right = c->blocks + j;
    if (i > j || !right->tap) {
        for (int row = 0; row < BLOCK; row++) clear(ROW(to, row), BLOCK);
        return;
    }
    write_gram(c->gram, left, right);
    EACH_VECTOR(lane, BLOCK) for (int row = 0; row < BLOCK; row += BLOCK_ROWS) {
        if (orders == USUAL_TOP - 1) write_cell_rows(to, c->gram, left, right, row, lane, USUAL_TOP - 1);
        else write_cell_rows(to, c->gram, left, right, row, lane, orders);
    }
}

/* Rows `start` to `start + count` of the panel at column `j`, of the covariance's upper half. */
static void write_cell_tile(matrix tile, const sweep *s, const cell_space *c, int start, int count, int j) {
    for (int column = 0; column < PANEL; column += BLOCK) {
        for (int row = 0; row < count; row += BLOCK) {
            write_block(from(tile, row, column), c, (start + row) / BLOCK, (j + column) / BLOCK, s->top - 1);
        }
    }
}
