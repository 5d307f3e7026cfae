/* The reverse pass: the gradient of any loss through a filter's run, or through a function's moments.
 *
 * Only the builds in double have it, and exports do not. native/structs.py mirrors every field.
 */
#ifndef PTPE_REVERSE_H
#define PTPE_REVERSE_H

#include "../core/ptpe.h"

/* Where the gradients against a function's constants are added. Each has the layout that its constant has. */
typedef struct {
    double *sums;
    const int64_t *places; /* for each operation, those of its first and second constant in `sums`, or -1 if unwanted */
} ptpe_weight_gradients;

/* The gradients against all that a feed points to. Those of its results are read, and the others are added to. A stream
 * without data stands for zeros, or for a gradient that is not wanted. */
typedef struct {
    ptpe_stream known, z, noise, input_noise, reports, means, covs;
    ptpe_weight_gradients function, noise_function, forward;
} ptpe_feed_gradients;

/* A job of one Gaussian at full rank, without iterations, that runs twice. Without `feeds` it filters, and fills
 * `records`. With them, it goes back through those, and `job.beliefs` must be as the first run has left them. */
typedef struct {
    ptpe_job job;
    ptpe_stream records;
    const ptpe_feed_gradients *feeds;
    const double *log_likelihoods; /* the gradient against each track's */
    double *beliefs; /* against each last belief, and afterwards each first one: mean, covariance and certain values */
} ptpe_recorded_job;

/* The gradients through `propagate`, where that gave the closed form. f has n inputs, k known inputs and m outputs. */
typedef struct {
    const ptpe_function *function;
    const double *inputs;                /* as `propagate` takes them */
    const double *mean, *residual_cov;   /* against the results (m) and (m, m) of each input */
    const double *jacobian;              /* (m, n + k): against the Jacobian, and the slopes against the known input */
    double *results;                     /* against `inputs` */
    ptpe_weight_gradients weights;
    int64_t count;
} ptpe_moment_gradients;

typedef struct ptpe_reverse {
    size_t (*record_size)(const ptpe_job *job); /* the bytes for one step of one track */
    size_t (*job_work)(const ptpe_recorded_job *job);
    int (*run)(ptpe_recorded_job *job, void *work);

    size_t (*moments_work)(const ptpe_function *function);
    void (*moments)(const ptpe_moment_gradients *call, void *work);
} ptpe_reverse;

#endif
