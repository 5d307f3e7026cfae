/* The expansion of a table, integrated piece by piece. moments/tables.py has the same rule, and explains it. */

#define TABLE_RANGE R(8)
#define FEWEST_STEPS 8
#define RULE_NODES 8
#define RULE_ERROR R(1e-9)
#define SEAM (R(4e-11) + 4 * EPSILON)

/* Gauss-Legendre on [0, 1]. Zeros fill the widest vector. */
static const real NODES_OF_RULE[RULE_NODES + LANES / 16 * RULE_NODES] = {
    R(0.019855071751231884), R(0.10166676129318664), R(0.2372337950418355), R(0.4082826787521751),
    R(0.5917173212478249),   R(0.7627662049581645),  R(0.8983332387068134), R(0.9801449282487681)};
static const real WEIGHTS_OF_RULE[RULE_NODES + LANES / 16 * RULE_NODES] = {
    R(0.05061426814518813), R(0.11119051722668724), R(0.15685332293894363), R(0.181341891689181),
    R(0.181341891689181),   R(0.15685332293894363), R(0.11119051722668724), R(0.05061426814518813)};

/* One belief on its way through a table. Here the lanes of a vector are nodes, and not units. */
typedef struct {
    real mean, s, value, slope, size; /* the last three are of the piece that holds the mean */
    vec square, sums[MOST_TERMS];     /* of the change from `value`: its square, and its product with each order */
} table_integral;

static real size_of_piece(const real *terms) {
    real size = 0;
    UNROLL for (int k = 0; k < TABLE_TERMS; k++) size += LIBM(fabs)(terms[k]);
    return size;
}

/* Add the part from `from` to `to` standard deviations, all of which lies in one piece or past an end. */
INLINE void integrate_piece(table_integral *t, const real *edges, const real *terms, real from, real to,
                            const int top) {
    const real low = edges[0], high = edges[1], start = t->mean < low ? low : t->mean > high ? high : t->mean;
    const real scale = 2 / (high > low ? high - low : 1), here = (start - low) * scale - 1;
    const real along_tangent = t->slope * (start - t->mean), seam = SEAM * (t->size + size_of_piece(terms));
    for (int node = 0; node < RULE_NODES; node += LANES) {
        const vec xi = from + (to - from) * load(NODES_OF_RULE + node);
        const vec offset = at_most(at_least(t->s * xi + (t->mean - start), splat(low - start)), splat(high - start));
        const vec there = here + offset * scale;
        vec secant = ZERO, before = ZERO;
        real value = 0;
        UNROLL for (int k = 0; k < TABLE_TERMS; k++) secant = secant * there + value, value = value * here + terms[k];
        const real rise = LIBM(fabs)(value - t->value - along_tangent) <= seam ? along_tangent : value - t->value;
        const vec change = rise + secant * scale * offset;
        vec term = (to - from) * load(WEIGHTS_OF_RULE + node) * density(xi) * change;
        t->square += term * change;
        UNROLL for (int k = 0; k <= top; k++) {
            const vec next = hermite_next(term, before, xi, ONE, k);
            t->sums[k] += term, before = term, term = next;
        }
    }
}

/* Cut the belief's range at even steps and at the edges, and integrate between the cuts. */
INLINE void integrate_table(table_integral *t, const real *edges, const real *terms, int pieces, const int top) {
    const int steps = larger(FEWEST_STEPS, top + 3);
    int edge = piece_at(edges, pieces, t->mean - TABLE_RANGE * t->s); /* the next to pass */
    while (edge > 0 && edges[edge] - t->mean > -TABLE_RANGE * t->s) edge--; /* that difference may have rounded up */
    real from = -TABLE_RANGE;
    for (int step = 1; step <= steps;) {
        const real even = TABLE_RANGE * (R(2 * step) / R(steps) - 1);
        const real at_edge = edge <= pieces ? (edges[edge] - t->mean) / t->s : R(INFINITY);
        const real to = at_edge < even ? at_edge : even;
        const int piece = smaller(larger(edge - 1, 0), pieces - 1);
        if (to > from) integrate_piece(t, edges + piece, terms + piece * TABLE_TERMS, from, to, top), from = to;
        if (at_edge < even) edge++;
        else step++;
    }
}

static void table_unit(expansion *e, const ptpe_op *op, const real *constants, vec mean, vec s, int top, int count) {
    const real *edges = constants + op->data[0], *terms = constants + op->data[1];
    const int kind = (int)op->params[0];
    const real margin = kind == TABLE_REACH ? 4 : kind == TABLE_DOMAIN ? 0 : TABLE_RANGE;
    e->mean = e->gain = ZERO;
    for (int i = 0; i < smaller(count, LANES); i++) {
        table_integral t;
        t.mean = LANE(mean, i), t.s = LANE(s, i), t.square = ZERO;
        const int covered = t.mean - margin * t.s >= edges[0] && t.mean + margin * t.s <= edges[op->rows];
        if (!covered || (kind == TABLE_STAND_IN && t.s == 0)) {
            LANE(e->mean, i) = R(NAN);
            continue;
        }
        t.size = size_of_piece(terms + table_at(op, constants, t.mean, &t.value, &t.slope) * TABLE_TERMS);
        LANE(e->mean, i) = t.value, LANE(e->gain, i) = t.slope;
        if (t.s == 0) continue;
        for (int k = 0; k <= top; k++) t.sums[k] = ZERO;
        if (LANES > 1 && top == USUAL_TOP) integrate_table(&t, edges, terms, op->rows, USUAL_TOP);
        else integrate_table(&t, edges, terms, op->rows, top);
        const real shift = lane_sum(t.sums[0]), linear = lane_sum(t.sums[1]);
        LANE(e->mean, i) += shift, LANE(e->gain, i) = linear / t.s;
        LANE(e->residual, i) = lane_sum(t.square) * (1 - RULE_ERROR - SLACK) - shift * shift - linear * linear;
        for (int k = 2; k <= top; k++) LANE(e->a[k], i) = lane_sum(t.sums[k]);
    }
}
