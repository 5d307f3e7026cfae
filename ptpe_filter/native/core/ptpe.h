/* The native core: runs captured Programs and square-root filter steps. It never allocates.
 *
 * core.c is compiled once for each precision and vector width. These descriptions are the same for all of them:
 * `void *` data holds numbers in the build's precision. packing.py fills them in, and mirrors every field.
 */
#ifndef PTPE_H
#define PTPE_H

#include <stddef.h>
#include <stdint.h>

enum ptpe_kind {
    PTPE_STATE,
    PTPE_KNOWN,
    PTPE_CONSTANT,
    PTPE_GATHER,
    PTPE_DENSE,
    PTPE_TOTAL,
    PTPE_ADD,
    PTPE_PRODUCT,
    PTPE_UNIT,
    PTPE_MASK,
    PTPE_BEARING
};

enum ptpe_unit {
    PTPE_SIGMOID,
    PTPE_TANH,
    PTPE_SOFTPLUS,
    PTPE_SILU,
    PTPE_GELU,
    PTPE_CLAMP,
    PTPE_ELU,
    PTPE_SIN,
    PTPE_EXP,
    PTPE_POWER,
    PTPE_POLE,
    PTPE_WRAP,
    PTPE_BEHIND,
    PTPE_MISH,
    PTPE_GELU_TANH,
    PTPE_ATAN,
    PTPE_TABLE,
    PTPE_STEP,
    PTPE_FLOOR,
    PTPE_CAPPED_EXP,
    PTPE_EXPM1,
    PTPE_LOG1P,
    PTPE_DOMINANCE
};

enum ptpe_level { PTPE_LEVEL_KNOWN, PTPE_LEVEL_LINEAR, PTPE_LEVEL_NONLINEAR };

enum ptpe_failure { PTPE_OK, PTPE_BAD_OUTPUT, PTPE_BAD_NOISE, PTPE_OVERFLOW };

/* Values live in one row of slots. Each operation's block starts on a vector boundary and is padded to one. */
typedef struct {
    int32_t kind, unit, level;
    int32_t out, size;    /* the result's slots */
    int32_t a, b, a_size; /* the inputs' slots; for PTPE_KNOWN, `a` is a position in the known input */
    int32_t a_level, b_level;
    int32_t source;       /* where its residuals go among the sources, or -1 */
    int32_t groups, rows; /* of a dense map; `rows` also counts a mixture's terms and a table's pieces */
    int32_t data[3];      /* positions in the constants; for a gather, in the indices */
    double params[3];
} ptpe_op;

/* A Program, and the method that linearises it: by points if there are any, else PTPE, whose order 0 is the EKF. */
typedef struct {
    const ptpe_op *ops;
    const int32_t *indices;
    const void *constants;
    const void *points;    /* (point_count, latent) offsets */
    const uint8_t *angles; /* for each output, whether it is an angle */
    double point_weight, point_centre;
    int32_t op_count, slots, input_size, known_size, output, output_size;
    int32_t unit_sources, sources; /* units come first and then products, each padded to two vectors */
    int32_t order, point_count;
    int32_t latent;    /* columns of the input's factor */
    int32_t monomials; /* where the constants hold each monomial's multinomial coefficient, or -1 to sum by pairs */
} ptpe_function;

/* A predict or an update: y = function(x, hidden state, noisy inputs) + noise. */
typedef struct {
    ptpe_function function;
    ptpe_function noise; /* gives the noise's covariance, if it has any operations */
    const uint8_t *state_angles;
    const void *bounds; /* (2, state_size), the lower and the upper ones, or NULL */
    const void *gate;   /* the largest squared Mahalanobis distance for 0, 1, ... `size` readings, or NULL */
    int32_t measures, size, state_size, hidden_start, hidden_size, noisy_size, dt_index;
} ptpe_stage;

/* One step's data for a stage. The noises are covariance matrices. */
typedef struct {
    const void *known, *z, *noise, *input_noise;
    void *z_mean, *z_cov; /* if given, these receive the prediction of the whole reading */
    uint8_t *rejected;    /* if given, this receives whether the gate turned the reading away */
} ptpe_data;

/* The data of step t of track i is at data + i * track + t * step, in bytes. */
typedef struct {
    char *data;
    int64_t track, step;
} ptpe_stream;

typedef struct {
    const ptpe_stage *stage;
    ptpe_stream known, z, noise, input_noise, z_mean, z_cov, rejected;
} ptpe_feed;

/* Some tracks to filter. A belief is (size + 1, size): the mean, then the lower-triangular factor. */
typedef struct {
    const ptpe_feed *feeds;
    const int64_t *lengths; /* for each track, or NULL */
    void *beliefs;          /* updated in place */
    void *means, *covs;     /* (tracks, steps, state_size) and (tracks, steps, state_size, state_size) */
    double *log_likelihoods;
    int64_t first_track, end_track, steps;
    int32_t feed_count, size, smooth;
    volatile int32_t stop; /* another thread may set this */
    int64_t track, step;   /* how far it has come */
    int32_t feed;
} ptpe_job;

/* Workspaces are counted in bytes, and must be aligned to 64. */
typedef struct {
    int32_t lanes, real_size;
    size_t (*stage_work)(const ptpe_stage *stage, int size);
    int (*advance)(const ptpe_stage *stage, int size, const void *belief, const ptpe_data *data, int check_noise,
                   void *next, double *log_likelihood, void *work);
    size_t (*job_work)(const ptpe_job *job);
    int (*run)(ptpe_job *job, void *work);
    size_t (*transform_work)(const ptpe_function *function);
    /* For each of `count` inputs (1 + latent, input_size): the mean, then the factor's columns. Each result is
     * (output_size, 1 + latent + output_size + input_size + known_size): the mean, G, Omega and the Jacobian. */
    void (*transform)(const ptpe_function *function, int64_t count, const void *inputs, const void *known,
                      void *results, void *work);
} ptpe_kernel;

#endif
