/* Run a Program: at points, or as a sweep that carries gains forward and slopes backward (moments/ptpe.py). */

/* Rows of `values` in a sweep: the mean, one gain per latent variable, the variance that residuals add, and slopes. */
typedef struct {
    const ptpe_function *f;
    const real *constants, *known;
    matrix values, adjoints;
    matrix directions, orders, slopes; /* of the sources: (latent, sources), (top - 1, sources), (outputs, sources) */
    real *lone;
    int latent, top;
} sweep;

#define UNLIKELY R(0.002) /* a branch of less chance is dropped if it has no moments */

static void run_dense(const ptpe_op *op, const real *constants, matrix values, int rows, int biased_rows) {
    const int blocks = op->groups * op->rows, in = op->a_size / blocks, out = op->size / blocks, width = padded(out);
    for (int block = 0; block < blocks; block++) { /* each block overwrites what the one before ran on into */
        ptrdiff_t group = block / op->rows;
        matrix weight = {(real *)constants + op->data[0] + group * in * width, width};
        matrix result = from(values, 0, op->out + block * out);
        const real *bias = constants + op->data[1] + group * width;
        multiply(result, as_is(from(values, 0, op->a + block * in)), weight, rows, in, out, 0);
        for (int row = 0; row < biased_rows; row++) {
            EACH_VECTOR(i, out) store(ROW(result, row) + i, load(ROW(result, row) + i) + load(bias + i));
        }
    }
}

/* Any operation but a dense map, on one row of values. If `slopes` is given, a unit leaves its slopes there. */
INLINE void run_row(const ptpe_function *f, const ptpe_op *op, const real *known, real *row, real *slopes) {
    const real *constants = (const real *)f->constants, *a = row + op->a, *b = row + op->b;
    const int size = op->size;
    real *out = row + op->out;
    switch (op->kind) {
    case PTPE_KNOWN:
        for (int i = 0; i < size; i++) out[i] = known[op->a + i];
        break;
    case PTPE_CONSTANT: copy(out, constants + op->data[0], size); break;
    case PTPE_GATHER:
        for (int i = 0; i < size; i++) out[i] = row[f->indices[op->data[0] + i]];
        break;
    case PTPE_TOTAL:
        EACH_VECTOR(i, size) {
            vec sum = ZERO;
            for (int at = i; at < op->a_size; at += size) sum += load(a + at);
            store(out + i, sum);
        }
        break;
    case PTPE_ADD:
        EACH_VECTOR(i, size) store(out + i, load(a + i) + R(op->params[0]) * load(b + i));
        break;
    case PTPE_PRODUCT:
        EACH_VECTOR(i, size) store(out + i, load(a + i) * load(b + i));
        break;
    case PTPE_MASK:
        EACH_VECTOR(i, size) store(out + i, choose(load(b + i) != 0, load(a + i) * load(b + i), ZERO));
        break;
    case PTPE_BEARING:
        for (int i = 0; i < size; i++) out[i] = LIBM(atan2)(a[i], a[i] == 0 && b[i] == 0 ? 1 : b[i]);
        break;
    default:
        EACH_VECTOR(i, size) {
            tangent t = unit_at(op, constants, only(load(a + i), size - i), size - i);
            store(out + i, t.value);
            if (slopes) store(slopes + op->out + i, t.slope);
        }
    }
}

/* Each of the first `count` rows of `values` starts with an input, and is completed. */
static void run_points(const ptpe_function *f, const real *known, matrix values, int count) {
    for (const ptpe_op *op = f->ops + 1; op < f->ops + f->op_count; op++) {
        if (op->kind == PTPE_DENSE) run_dense(op, (const real *)f->constants, values, count, count);
        else
            for (int row = 0; row < count; row++) run_row(f, op, known, ROW(values, row), NULL);
    }
}

/* Every row of gains at `to` becomes `scale` times the row at `a`. */
INLINE void scale_gains(matrix to, matrix a, vec scale, int rows, int count) {
    for (int c = 0; c < rows; c++) put(ROW(to, c), scale * load(ROW(a, c)), count);
}

static void sweep_unit(const sweep *s, const ptpe_op *op) {
    const int r = s->latent, top = s->top;
    real *mean = s->values.at, *extra = ROW(s->values, r + 1), *slopes = ROW(s->values, r + 2);
    if (op->source < 0 || !s->f->order) {
        run_row(s->f, op, s->known, mean, slopes);
        EACH_VECTOR(i, op->size) {
            scale_gains(from(s->values, 1, op->out + i), from(s->values, 1, op->a + i), load(slopes + op->out + i), r,
                        LANES);
        }
        copy(extra + op->out, extra + op->a, op->size);
        return;
    }
    EACH_VECTOR(i, op->size) {
        const int count = op->size - i, in = op->a + i, out = op->out + i, source = op->source + i;
        const matrix gains = from(s->values, 1, in);
        vec linear = ZERO, inherited = only(load(extra + in), count);
        for (int c = 0; c < r; c++) linear += load(ROW(gains, c)) * load(ROW(gains, c));
        linear = only(linear, count);
        vec var = linear + inherited, over = safe_inverse_sqrt(var);
        expansion e;
        expand(&e, op, s->constants, only(load(mean + in), count), var, var * over, count, top);
        store(mean + out, e.mean), store(slopes + out, e.gain);
        store(extra + out, e.residual + inherited * e.gain * e.gain);
        scale_gains(from(s->values, 1, out), gains, e.gain, r, LANES);
        scale_gains(from(s->directions, 0, source), gains, over, r, count);
        vec share = linear * over * over, power = share, lone = e.residual;
        for (int k = 2; k <= top; k++) {
            power *= share, lone -= e.a[k] * e.a[k] * power;
            put(ROW(s->orders, k - 2) + source, e.a[k], count);
        }
        put(s->lone + source, at_least(lone, ZERO), count);
    }
}

INLINE vec finite_part(vec x) { return choose(0 * x == 0, x, ZERO); }

/* A factor of a product, or zero where a mask has dropped it. */
INLINE vec factor_at(const real *at, mask dropped, const int masks) {
    return masks ? choose(dropped, ZERO, load(at)) : load(at);
}

/* A product, or with `masks` a mask. */
INLINE void sweep_product(const sweep *s, const ptpe_op *op, const int masks) {
    const int r = s->latent;
    real *mean = s->values.at, *extra = ROW(s->values, r + 1);
    EACH_VECTOR(i, op->size) {
        const int count = op->size - i, a = op->a + i, b = op->b + i, out = op->out + i;
        const vec chance = vabs(load(mean + b)), least = choose(0 * load(mean + a) != 0, splat(UNLIKELY), ZERO);
        const mask dropped = chance <= least;
        const vec mean_a = factor_at(mean + a, dropped, masks), mean_b = factor_at(mean + b, dropped, masks);
        const vec extra_a = factor_at(extra + a, dropped, masks), extra_b = factor_at(extra + b, dropped, masks);
        vec var_a = ZERO, var_b = ZERO, cov = ZERO;
        for (int c = 1; c <= r; c++) {
            const real *gains = ROW(s->values, c);
            vec x = factor_at(gains + a, dropped, masks), y = factor_at(gains + b, dropped, masks);
            var_a += x * x, var_b += y * y, cov += x * y;
            store(ROW(s->values, c) + out, x * mean_b + y * mean_a);
        }
        vec passed = extra_a * mean_b * mean_b + extra_b * mean_a * mean_a;
        if (op->source < 0 || !s->f->order) {
            store(mean + out, mean_a * mean_b), store(extra + out, passed);
            continue;
        }
        vec lone = extra_a * var_b + extra_b * var_a + extra_a * extra_b;
        store(mean + out, mean_a * mean_b + cov), store(extra + out, passed + var_a * var_b + cov * cov + lone);
        /* 4ab = (a + b)^2 - (a - b)^2: the residual of a product is that of two squares. */
        vec over_a = safe_inverse_sqrt(var_a), over_b = safe_inverse_sqrt(var_b);
        vec size = root_of(2) * (var_a * over_a) * (var_b * over_b);
        for (int half = 0; half < 2; half++) {
            const int source = op->source + half * op->size + i;
            const vec scale_a = R(0.5) * over_a, scale_b = (half ? R(-0.5) : R(0.5)) * over_b;
            for (int c = 0; c < r; c++) {
                const real *gains = ROW(s->values, c + 1);
                const vec x = factor_at(gains + a, dropped, masks), y = factor_at(gains + b, dropped, masks);
                put(ROW(s->directions, c) + source, x * scale_a + y * scale_b, count);
            }
            put(s->orders.at + source, half ? -size : size, count);
            put(s->lone + source, R(0.5) * lone, count);
        }
    }
}

/* The input's mean and gains are in place. */
static void sweep_forward(const sweep *s) {
    const ptpe_function *f = s->f;
    const int r = s->latent;
    real *extra = ROW(s->values, r + 1);
    clear(extra, f->input_size);
    for (const ptpe_op *op = f->ops + 1; op < f->ops + f->op_count; op++) {
        if (op->level == PTPE_LEVEL_KNOWN) {
            if (op->kind == PTPE_DENSE) run_dense(op, s->constants, s->values, 1, 1);
            else run_row(f, op, s->known, s->values.at, ROW(s->values, r + 2));
            for (int c = 1; c <= r + 1; c++) clear(ROW(s->values, c) + op->out, op->size);
        } else if (op->kind == PTPE_DENSE) {
            run_dense(op, s->constants, s->values, r + 1, 1);
            clear(extra + op->out, op->size);
        } else if (op->kind == PTPE_UNIT) {
            sweep_unit(s, op);
        } else if (op->kind == PTPE_PRODUCT) {
            sweep_product(s, op, 0);
        } else if (op->kind == PTPE_MASK) {
            sweep_product(s, op, 1);
        } else {
            for (int c = 0; c <= r; c++) run_row(f, op, NULL, ROW(s->values, c), NULL);
            if (op->kind != PTPE_ADD) run_row(f, op, NULL, extra, NULL);
            else
                EACH_VECTOR(i, op->size) store(extra + op->out + i, load(extra + op->a + i) + load(extra + op->b + i));
        }
    }
}

/* In every row of the adjoints, add the block at `out`, times `scales` if given and else `scale`, to the one at `to`. */
INLINE void pass_back(const sweep *s, int to, int out, int size, const real *scales, real scale) {
    const matrix adjoints = s->adjoints;
    const int rows = s->f->output_size, has_branches = s->f->has_branches;
    EACH_VECTOR(i, size) {
        const vec given = scales ? load(scales + i) : splat(scale), factor = has_branches ? finite_part(given) : given;
        for (int o = 0; o < rows; o++) {
            real *row = ROW(adjoints, o);
            store(row + to + i, load(row + to + i) + only(factor * load(row + out + i), size - i));
        }
    }
}

static void pass_back_dense(const ptpe_op *op, const real *constants, matrix adjoints, int rows) {
    const int blocks = op->groups * op->rows, in = op->a_size / blocks, out = op->size / blocks, width = padded(in);
    for (int block = 0; block < blocks; block++) {
        matrix weight = {(real *)constants + op->data[2] + (ptrdiff_t)(block / op->rows) * out * width, width};
        view slopes = as_is(from(adjoints, 0, op->out + block * out));
        multiply(from(adjoints, 0, op->a + block * in), slopes, weight, rows, out, in, 1);
    }
}

/* The slopes of the outputs against every value of level `lowest` or above, and so against each source. */
static void sweep_backward(const sweep *s, int lowest) {
    const ptpe_function *f = s->f;
    const int rows = f->output_size;
    const matrix adjoints = s->adjoints;
    const real *mean = s->values.at, *slopes = ROW(s->values, s->latent + 2);
    memset(adjoints.at, 0, sizeof(real) * (size_t)(rows * adjoints.stride));
    for (int o = 0; o < rows; o++) ROW(adjoints, o)[f->output + o] = 1;
    for (const ptpe_op *op = f->ops + f->op_count - 1; op > f->ops; op--) {
        const int to_a = op->a_level >= lowest, to_b = op->b_level >= lowest, out = op->out, size = op->size;
        for (int half = 0; op->source >= 0 && half <= (op->kind != PTPE_UNIT); half++) {
            EACH_VECTOR(i, size) {
                matrix to = from(s->slopes, 0, op->source + half * size + i);
                scale_gains(to, from(adjoints, 0, out + i), ONE, rows, size - i);
            }
        }
        if (!to_a && !to_b) continue;
        switch (op->kind) {
        case PTPE_DENSE: pass_back_dense(op, s->constants, adjoints, rows); break;
        case PTPE_UNIT: pass_back(s, op->a, out, size, slopes + out, 0); break;
        case PTPE_PRODUCT:
        case PTPE_MASK:
            if (to_a) pass_back(s, op->a, out, size, mean + op->b, 0);
            if (to_b) pass_back(s, op->b, out, size, mean + op->a, 0);
            break;
        case PTPE_ADD:
            if (to_a) pass_back(s, op->a, out, size, NULL, 1);
            if (to_b) pass_back(s, op->b, out, size, NULL, R(op->params[0]));
            break;
        case PTPE_TOTAL:
            for (int at = 0; at < op->a_size; at += size) pass_back(s, op->a + at, out, size, NULL, 1);
            break;
        case PTPE_GATHER:
            for (int o = 0; o < rows; o++) {
                real *row = ROW(adjoints, o);
                for (int i = 0; i < size; i++) row[f->indices[op->data[0] + i]] += row[out + i];
            }
            break;
        default: break; /* a bearing has no slope */
        }
    }
}

/* Put 0 for what the sources in a dropped branch may hold. In a branch that is taken, that reaches the output's mean. */
static void keep_finite_sources(const sweep *s) {
    EACH_VECTOR(i, s->f->sources) {
        for (int c = 0; c < s->latent; c++) {
            store(ROW(s->directions, c) + i, finite_part(load(ROW(s->directions, c) + i)));
        }
        for (int k = 0; k < s->top - 1; k++) store(ROW(s->orders, k) + i, finite_part(load(ROW(s->orders, k) + i)));
        store(s->lone + i, finite_part(load(s->lone + i)));
    }
}
