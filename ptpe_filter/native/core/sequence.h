/* Filter and smooth whole tracks.
 *
 * To smooth, each step carries passengers: the previous state's whitened error, as extra rows of the belief. The
 * filter's own reflections then leave it as offset + M xi + N eta, in terms of the new whitened error xi, and the
 * backward pass inverts nothing.
 */

typedef struct {
    step *steps;
    real *joint;   /* the belief with its passengers */
    real *records; /* for each step: the offset, then the rows [M N] */
    real *offset, *earlier, *spread, *product, **root;
    matrix later, columns;
    factor_space factoring;
} sequence;

static void carve_sequence(sequence *q, arena *a, const ptpe_job *job) {
    const size_t size = (size_t)job->size, smooth = (size_t)job->smooth;
    q->steps = (step *)carve(a, sizeof(step) * (size_t)job->feed_count);
    const size_t start = a->used;
    size_t end = start;
    for (int i = 0; i < job->feed_count; i++) { /* the stages take turns in the same space */
        step measured;
        a->used = GAP ? end : start;
        carve_step(a->base ? q->steps + i : &measured, a, job->feeds[i].stage, job->size * (1 + job->smooth));
        end = a->used > end ? a->used : end;
    }
    a->used = end;
    q->joint = carve_reals(a, smooth * (2 * size + 1), 2 * size);
    q->records = carve_reals(a, smooth * (size_t)job->steps, size * (2 * size + 1));
    q->offset = carve_reals(a, smooth, size), q->earlier = carve_reals(a, smooth, size);
    q->spread = carve_reals(a, smooth * size, size), q->product = carve_reals(a, smooth * size, size);
    q->root = (real **)carve(a, smooth * size * sizeof(real *));
    q->later = carve_matrix(a, job->smooth * job->size, job->size);
    q->columns = carve_matrix(a, job->smooth * 2 * job->size, job->size);
    q->factoring = carve_factor_space(a, job->size, 2 * job->size);
}

static size_t job_work(const ptpe_job *job) {
    arena a = {NULL, 0};
    sequence q;
    carve_sequence(&q, &a, job);
    return a.used;
}

/* L L' (n, n), for the corner of a lower-triangular matrix whose rows are `stride` apart. */
static void write_cov(real *cov, const real *lower, ptrdiff_t stride, int n) {
    for (ptrdiff_t i = 0; i < n; i++) {
        for (ptrdiff_t j = 0; j <= i; j++) {
            const real *a = lower + i * stride, *b = lower + j * stride;
            vec sums = ZERO;
            int c = 0;
            for (; c + LANES <= j + 1; c += LANES) sums += load(a + c) * load(b + c);
            real sum = c ? lane_sum(sums) : 0;
            for (; c <= j; c++) sum += a[c] * b[c];
            cov[i * n + j] = cov[j * n + i] = sum;
        }
    }
}

static void copy_corner(real *to, ptrdiff_t to_stride, const real *source, ptrdiff_t stride, int rows, int columns) {
    for (int i = 0; i < rows; i++) memcpy(to + i * to_stride, source + i * stride, sizeof(real) * (size_t)columns);
}

/* On entry `covs` holds the corners of the filtered factors. */
static void smooth_track(const sequence *q, const ptpe_stage *stage, int size, int64_t length, real *means,
                         real *covs) {
    const int n = stage->state_size;
    real *offset = q->offset, *spread = q->spread; /* the whitened error's mean and factor */
    memset(offset, 0, sizeof(real) * (size_t)size), memset(spread, 0, sizeof(real) * (size_t)size * (size_t)size);
    for (ptrdiff_t i = 0; i < size; i++) spread[i * size + i] = 1;
    for (int64_t t = length - 1; t >= 0; t--) {
        real *mean = means + t * n, *cov = covs + t * n * n;
        for (ptrdiff_t i = 0; i < n; i++) {
            for (ptrdiff_t c = 0; c <= i; c++) {
                real sum = 0;
                for (ptrdiff_t k = c; k <= i; k++) sum += cov[i * n + k] * spread[k * size + c];
                q->product[i * n + c] = sum, mean[i] += cov[i * n + c] * offset[c];
            }
            if (stage->state_angles && stage->state_angles[i]) mean[i] = wrap_angle(mean[i]);
        }
        write_cov(cov, q->product, n, n);
        const real *record = q->records + t * size * (2 * size + 1);
        for (int c = 0; c < size; c++) clear(ROW(q->later, c), size), clear(ROW(q->columns, size + c), size);
        for (ptrdiff_t i = 0; i < size; i++) {
            const real *row = record + size + i * 2 * size;
            q->earlier[i] = record[i];
            for (int c = 0; c < size; c++) {
                q->earlier[i] += row[c] * offset[c];
                ROW(q->later, c)[i] = row[c], ROW(q->columns, size + c)[i] = row[size + c];
            }
        }
        memcpy(offset, q->earlier, sizeof(real) * (size_t)size);
        multiply(q->columns, (view){spread, 1, size}, q->later, size, size, size, 0);
        triangularise(q->root, q->columns, 2 * size, size, 0, NULL, &q->factoring);
        write_lower(spread, q->root, 0, size);
    }
}

INLINE void *at_step(ptpe_stream stream, int64_t track, int64_t t) {
    return stream.data ? stream.data + track * stream.track + t * stream.step : NULL;
}

static int run_track(ptpe_job *job, const sequence *q, int64_t track) {
    const ptrdiff_t size = job->size, wide = 2 * size, n = job->feeds->stage->state_size;
    const int64_t length = job->lengths ? job->lengths[track] : job->steps;
    real *belief = (real *)job->beliefs + track * size * (size + 1), *state = job->smooth ? q->joint : belief;
    real *means = (real *)job->means + track * job->steps * n, *covs = (real *)job->covs + track * job->steps * n * n;
    double total = 0;
    for (int64_t t = 0; t < length && !job->stop; t++) {
        if (t % 64 == 0) job->step = t; /* seldom: another thread's job may share the cache line */
        if (job->smooth) {
            memset(state, 0, sizeof(real) * (size_t)(wide * (wide + 1)));
            copy_corner(state, wide, belief, size, job->size + 1, job->size);
            for (ptrdiff_t i = 0; i < size; i++) state[(size + 1 + i) * wide + i] = 1;
        }
        for (int i = 0; i < job->feed_count; i++) {
            const ptpe_feed *feed = job->feeds + i;
            const ptpe_data data = {at_step(feed->known, track, t),
                                    at_step(feed->z, track, t),
                                    at_step(feed->noise, track, t),
                                    at_step(feed->input_noise, track, t),
                                    at_step(feed->z_mean, track, t),
                                    at_step(feed->z_cov, track, t),
                                    (uint8_t *)at_step(feed->rejected, track, t)};
            double log_likelihood;
            const int failure = take_step(q->steps + i, state, &data, 0, state, &log_likelihood);
            if (failure) return job->step = t, job->feed = i, failure;
            total += log_likelihood;
        }
        if (job->smooth) {
            real *record = q->records + t * size * (wide + 1);
            memcpy(record, state + size, sizeof(real) * (size_t)size);
            memcpy(record + size, state + (size + 1) * wide, sizeof(real) * (size_t)(size * wide));
            copy_corner(belief, size, state, wide, job->size + 1, job->size);
            copy_corner(covs + t * n * n, n, belief + size, size, (int)n, (int)n);
        } else {
            write_cov(covs + t * n * n, belief + size, size, (int)n);
        }
        memcpy(means + t * n, belief, sizeof(real) * (size_t)n);
    }
    if (job->smooth && !job->stop) smooth_track(q, job->feeds->stage, job->size, length, means, covs);
    for (int64_t i = length * n; i < job->steps * n; i++) means[i] = R(NAN);
    for (int64_t i = length * n * n; i < job->steps * n * n; i++) covs[i] = R(NAN);
    job->log_likelihoods[track] = total;
    return PTPE_OK;
}

static int run_job(ptpe_job *job, void *work) {
    arena a = {(char *)work, 0};
    sequence q;
    carve_sequence(&q, &a, job);
    for (job->track = job->first_track; job->track < job->end_track && !job->stop; job->track++) {
        const int failure = run_track(job, &q, job->track);
        if (failure) return failure;
    }
    return PTPE_OK;
}
