/* Run a Program at points. Each row of `values` has a slot for every value. */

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

/* A gather's indices are runs of neighbours, each as its first slot and its length. */
#define EACH_RUN(run, at, f, op) \
    for (const int32_t *run = (f)->indices + (op)->data[0]; at < (op)->size; at += run[1], run += 2)

/* Each run overwrites what the one before ran on into. */
static void run_gather(const ptpe_function *f, const ptpe_op *op, matrix values, int rows) {
    int at = 0;
    EACH_RUN(run, at, f, op) {
        const int first = run[0], count = run[1];
        for (int row = 0; row < rows; row++) {
            if (count == 1) ROW(values, row)[op->out + at] = ROW(values, row)[first];
            else copy(ROW(values, row) + op->out + at, ROW(values, row) + first, count);
        }
    }
}

#define EACH_ROW(row, values, rows) \
    for (real *row = (values).at, *end = ROW(values, rows); row != end; row += (values).stride)

/* One operation on some rows. If `slopes` is given, a unit leaves its slopes there. */
static void run_op(const ptpe_function *f, const ptpe_op *op, const real *known, matrix values, int rows,
                   real *slopes) {
    const real *constants = (const real *)f->constants, alpha = R(op->params[0]);
    const int size = op->size, a = op->a, b = op->b, out = op->out;
    switch (op->kind) {
    case PTPE_KNOWN:
        EACH_ROW(row, values, rows) for (int i = 0; i < size; i++) row[out + i] = known[a + i];
        break;
    case PTPE_CONSTANT: EACH_ROW(row, values, rows) copy(row + out, constants + op->data[0], size); break;
    case PTPE_DENSE: run_dense(op, constants, values, rows, rows); break;
    case PTPE_GATHER: run_gather(f, op, values, rows); break;
    case PTPE_TOTAL:
        EACH_VECTOR(i, size) EACH_ROW(row, values, rows) {
            vec sum = ZERO;
            for (int at = i; at < op->a_size; at += size) sum += load(row + a + at);
            store(row + out + i, sum);
        }
        break;
    case PTPE_ADD:
        EACH_VECTOR(i, size) EACH_ROW(row, values, rows) {
            store(row + out + i, load(row + a + i) + alpha * load(row + b + i));
        }
        break;
    case PTPE_PRODUCT:
        EACH_VECTOR(i, size) EACH_ROW(row, values, rows) store(row + out + i, load(row + a + i) * load(row + b + i));
        break;
    case PTPE_MASK:
        EACH_VECTOR(i, size) EACH_ROW(row, values, rows) {
            store(row + out + i, choose(load(row + b + i) != 0, load(row + a + i) * load(row + b + i), ZERO));
        }
        break;
    case PTPE_BEARING:
        EACH_ROW(row, values, rows) for (int i = 0; i < size; i++) {
            row[out + i] = LIBM(atan2)(row[a + i], row[a + i] == 0 && row[b + i] == 0 ? 1 : row[b + i]);
        }
        break;
    default:
        /* The commonest units get loops of their own, in which the work on several vectors overlaps. */
        if (LANES > 1 && !slopes && op->unit == PTPE_TANH) {
            EACH_VECTOR(i, size) EACH_ROW(row, values, rows) store(row + out + i, tanh_at(load(row + a + i)).value);
        } else if (LANES > 1 && !slopes && op->unit == PTPE_SIGMOID) {
            EACH_VECTOR(i, size) EACH_ROW(row, values, rows) store(row + out + i, sigmoid_at(load(row + a + i)).value);
        } else {
            EACH_VECTOR(i, size) EACH_ROW(row, values, rows) {
                const tangent t = unit_at(op, constants, only(load(row + a + i), size - i), size - i);
                store(row + out + i, t.value);
                if (slopes) store(slopes + out + i, t.slope);
            }
        }
    }
}

/* Each of the first `count` rows of `values` starts with an input, and is completed. */
static void run_points(const ptpe_function *f, const real *known, matrix values, int count) {
    for (const ptpe_op *op = f->ops + 1; op < f->ops + f->op_count; op++) run_op(f, op, known, values, count, NULL);
}
