/* Reverse the backward sweep, which has found T and the Jacobian. That sweep is linear, so its reverse runs forward: it
 * carries a row of *tangents* for each output through the Program's local gains.
 *
 * The same walk carries the *axes*. The gradient against the input's factor tells that against its covariance only if
 * the factor can be inverted. Where it cannot, each value also carries its gain against each axis of the input. Those
 * count in no variance, so they change nothing, and their gradient at the input is twice that against the covariance.
 */

/* The gradients against a sweep. Rows of `values`: the mean, `gains` gains of which any axes come last, and the
 * variance that residuals add. */
typedef struct {
    const sweep *s;
    function_gradient function;
    int gains, axes;
    int weighs_scales; /* whether the loss depends on how a product is split into squares. Omega does not. */
    matrix values;
    matrix directions, orders, slopes; /* of the sources, as in the sweep. Directions go on with those of the axes. */
    real *lone;
    matrix tangents;                    /* (outputs, slots): against the sweep's `adjoints` */
    int has_known_tangents;             /* whether those can be other than 0 at known values */
    matrix axis_gains, axis_directions; /* (axes, slots) and (axes, sources). These two are not gradients. */
} sweep_gradient;

INLINE int expands(const ptpe_function *f) { return f->order && f->sources; }
INLINE int is_source(const sweep *s, const ptpe_op *op) { return op->source >= 0 && s->f->order; }

/* A mask's slopes have no use, so they keep what it has dropped once its inputs are made finite. */
static void mark_dropped(const sweep *s) {
    for (const ptpe_op *op = s->f->ops; s->f->has_branches && op < s->f->ops + s->f->op_count; op++) {
        if (op->kind != PTPE_MASK) continue;
        EACH_VECTOR(i, op->size) store(unit_slopes(s) + op->out + i, indicator(dropped_by(s, op, i)));
    }
}

/* For a vector of a product's or a mask's results from number i on: 1, or 0 where it is dropped. */
INLINE vec kept_at(const sweep *s, const ptpe_op *op, int i) {
    return op->kind == PTPE_MASK ? 1 - load(unit_slopes(s) + op->out + i) : ONE;
}

/* Carry rows through one operation that has inputs, by its local gains. */
static void push_rows(const sweep *s, const ptpe_op *op, matrix rows, int count) {
    const real *mean = s->values.at;
    if (op->kind == PTPE_DENSE) {
        run_dense(op, s->constants, rows, count, 0);
    } else if (op->kind == PTPE_UNIT) {
        EACH_VECTOR(i, op->size) {
            const vec slope = load(unit_slopes(s) + op->out + i);
            scale_gains(from(rows, 0, op->out + i), from(rows, 0, op->a + i), slope, count, LANES);
        }
    } else if (op->kind == PTPE_PRODUCT || op->kind == PTPE_MASK) {
        EACH_VECTOR(i, op->size) {
            const vec kept = kept_at(s, op, i), a = kept * load(mean + op->a + i), b = kept * load(mean + op->b + i);
            EACH_ROW(row, rows, count) store(row + op->out + i, b * load(row + op->a + i) + a * load(row + op->b + i));
        }
    } else {
        run_op(s->f, op, NULL, rows, count, NULL);
    }
}

/* Fill the tangents from the gradients against T and, in its first slots, against the Jacobian. `known` has those
 * against the slopes against the known input, or no data. */
static void push_tangents(sweep_gradient *g, matrix known) {
    const sweep *s = g->s;
    const int m = s->f->output_size;
    g->has_known_tangents = known.at != NULL;
    for (const ptpe_op *op = s->f->ops + 1; op < s->f->ops + s->f->op_count; op++) {
        const matrix result = from(g->tangents, 0, op->out);
        if (op->kind == PTPE_KNOWN && known.at) {
            copy_corner(result.at, result.stride, known.at + op->a, known.stride, m, op->size);
        } else if (op->a_level < 0 || op->kind == PTPE_BEARING || (op->level == PTPE_LEVEL_KNOWN && !known.at)) {
            clear_matrix(result, m, op->size);
        } else {
            push_rows(s, op, g->tangents, m);
        }
        for (int half = 0; is_source(s, op) && half <= (op->kind != PTPE_UNIT); half++) {
            add_matrix(result, from(g->slopes, 0, op->source + half * op->size), 1, m, op->size);
        }
    }
}

static void push_axes(const sweep_gradient *g) {
    const sweep *s = g->s;
    clear_matrix(g->axis_gains, g->axes, s->f->input_size);
    for (int i = 0; i < g->axes; i++) ROW(g->axis_gains, i)[i] = 1;
    for (const ptpe_op *op = s->f->ops + 1; g->axes && op < s->f->ops + s->f->op_count; op++) {
        if (op->level == PTPE_LEVEL_KNOWN) clear_matrix(from(g->axis_gains, 0, op->out), g->axes, op->size);
        else push_rows(s, op, g->axis_gains, g->axes);
    }
}

/* The gradient against the local gain from a vector of values at slot `in` to those at slot `out`, through the forward
 * sweep's gains and through the backward sweep. */
INLINE vec local_gain_gradient(const sweep_gradient *g, int in, int out) {
    const sweep *s = g->s;
    return column_dots(from(s->values, 1, in), from(g->values, 1, out), g->gains - g->axes) +
           column_dots(from(g->tangents, 0, in), from(s->adjoints, 0, out), s->f->output_size);
}
