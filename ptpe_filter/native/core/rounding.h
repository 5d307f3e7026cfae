/* Estimate what rounding did to the means of a forward sweep.
 *
 * Every value is given an error of about one rounding, and the errors are carried to the outputs as gains are. So a
 * large offset that a network subtracts, or a small value that it scales up, shows there. The errors' sizes and signs
 * are scrambled, and there are two sets of them, so that it takes a rare chance for them to cancel.
 */

#define ERROR_ROWS 2
#define ONE_ROUNDING R(0.25) /* its root mean square is 0.21 EPSILON */

/* Numbers from 1 to 2 of either sign, by a multiplicative hash of the position of each lane. */
INLINE vec scrambled(int slot, int row) {
    static const uint32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    unsigned_mask bits;
    memcpy(&bits, lanes, sizeof bits);
    bits = (bits + (uint32_t)slot) * (row ? 0x85EBCA6Bu : 0x9E3779B1u);
    return (vec)((((bits ^ (bits << 13)) & 0x80000000u) | 0x3F800000u) | (bits >> 9));
}

/* Carry the errors through a vector of an operation's results. */
INLINE vec carried_error(const sweep *s, const ptpe_op *op, const real *errors, int i) {
    const real *mean = s->values.at;
    switch (op->kind) {
    case PTPE_STATE:
    case PTPE_KNOWN:
    case PTPE_CONSTANT: return ZERO;
    case PTPE_UNIT: return load(unit_slopes(s) + op->out + i) * load(errors + op->a + i);
    case PTPE_PRODUCT:
        return load(errors + op->a + i) * load(mean + op->b + i) + load(errors + op->b + i) * load(mean + op->a + i);
    default: return load(errors + op->out + i);
    }
}

/* Fill ERROR_ROWS rows of `errors`, in units of EPSILON. */
static void carry_errors(matrix errors, const sweep *s) {
    const ptpe_function *f = s->f;
    for (const ptpe_op *op = f->ops; op < f->ops + f->op_count; op++) {
        const int is_nonlinear = op->kind == PTPE_UNIT || op->kind == PTPE_PRODUCT;
        if (op->kind == PTPE_DENSE) run_dense(op, s->constants, errors, ERROR_ROWS, 0);
        else if (op->a_size && !is_nonlinear) run_op(f, op, NULL, errors, ERROR_ROWS, NULL);
        if (op->kind == PTPE_GATHER) continue;
        EACH_VECTOR(i, op->size) {
            vec size = vabs(load(s->values.at + op->out + i));
            if (op->kind == PTPE_STATE) size += vsqrt(column_squares(from(s->values, 1, i), s->latent)); /* gains */
            size = is_nonlinear ? 1 + size : ONE_ROUNDING * size; /* an expansion has terms of size 1 */
            UNROLL for (int row = 0; row < ERROR_ROWS; row++) {
                const vec carried = carried_error(s, op, ROW(errors, row), i);
                store(ROW(errors, row) + op->out + i, carried + size * scrambled(op->out + i, row));
            }
        }
    }
}
