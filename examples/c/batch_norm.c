/* A batch norm in C that answers `bnaudit export`: fp32, NCHW, forward and backward.
 *
 *     bnaudit export --out cases
 *     cc -O2 -o batch_norm examples/c/batch_norm.c -lm
 *     ./batch_norm cases/0*
 *     bnaudit check cases
 *
 * through_ctypes.py calls the same two functions from Python, so that a sweep can seek causes.
 *
 * It sums in double, and is sound. Build it with -DSUM=float to see what a serial fp32 sum loses.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef SUM
#define SUM double
#endif

/* A .npy file is 10 bytes, a text header with the dtype and shape, and the values. */
typedef struct {
    unsigned char start[10];
    char header[256];
    size_t header_size, shape[5], rank, count;
    void *values; /* NULL if the case has no such tensor */
} Tensor;

static const char *folder;

static void fail(const char *name, const char *why) {
    fprintf(stderr, "%s/%s.npy: %s\n", folder, name, why);
    exit(1);
}

static FILE *open_npy(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.npy", folder, name);
    return fopen(path, mode);
}

/* `dtype` is "<f4", "<f8" or "<i4". Its last digit is the size of one value. */
static Tensor load(const char *name, const char *dtype) {
    Tensor t = {.count = 1};
    FILE *file = open_npy(name, "rb");
    if (!file) return t;
    if (fread(t.start, 1, 10, file) != 10) fail(name, "truncated");
    t.header_size = t.start[8] + 256u * t.start[9];
    if (t.header_size >= sizeof t.header || !fread(t.header, t.header_size, 1, file)) fail(name, "bad header");
    char *at = strchr(t.header, '('), *end;
    if (!at || !strstr(t.header, dtype)) fail(name, "this program takes fp32 only");
    for (size_t size; t.rank < 5 && (size = strtoul(at + 1, &end, 10)) > 0; at = end)
        t.count *= t.shape[t.rank++] = size;
    size_t item = (size_t)(dtype[2] - '0');
    t.values = calloc(t.count, item);
    if (!t.values || fread(t.values, item, t.count, file) != t.count) fail(name, "cannot read its values");
    fclose(file);
    return t;
}

static double load_scalar(const char *name, const char *dtype) {
    Tensor t = load(name, dtype);
    if (!t.values) fail(name, "missing");
    double value = dtype[1] == 'f' ? *(double *)t.values : *(int *)t.values;
    free(t.values);
    return value;
}

/* Each output has the shape and dtype of some input, so that input's header will do. */
static void save(const char *name, Tensor like, const float *values) {
    if (!like.values) return;
    FILE *file = open_npy(name, "wb");
    if (!file) fail(name, "cannot write");
    fwrite(like.start, 1, 10, file);
    fwrite(like.header, 1, like.header_size, file);
    if (fwrite(values, sizeof *values, like.count, file) != like.count || fclose(file)) fail(name, "cannot write");
}

/* A program may decline a case. One that it leaves without a word counts as a crash. */
static void decline(const char *reason) {
    char path[4096];
    snprintf(path, sizeof path, "%s/unsupported.txt", folder);
    FILE *file = fopen(path, "w");
    if (!file || fputs(reason, file) < 0 || fclose(file)) fail("y", "cannot decline");
}

#define AT(j) (((j) / image * channels + c) * image + (j) % image)

typedef struct { SUM mean, var; } Statistics;

static Statistics of_batch(const float *x, size_t batch, size_t channels, size_t image, size_t c) {
    size_t n = batch * image;
    SUM mean = 0, var = 0;
    for (size_t j = 0; j < n; j++) mean += x[AT(j)];
    mean /= n;
    for (size_t j = 0; j < n; j++) var += (x[AT(j)] - mean) * (x[AT(j)] - mean);
    return (Statistics){mean, var / n};
}

/* weight and bias may be NULL, and in training so may the running statistics. */
void forward(size_t batch, size_t channels, size_t image, int training, double eps, double momentum, const float *x,
             float *running_mean, float *running_var, const float *weight, const float *bias, float *y) {
    size_t n = batch * image;
    for (size_t c = 0; c < channels; c++) {
        Statistics s = training ? of_batch(x, batch, channels, image, c) : (Statistics){running_mean[c], running_var[c]};
        if (training && running_mean && n) { /* an empty batch leaves them alone */
            running_mean[c] = (1 - momentum) * running_mean[c] + momentum * s.mean;
            running_var[c] = (1 - momentum) * running_var[c] + momentum * s.var * n / (n > 1 ? n - 1 : 1);
        }
        SUM invstd = 1 / sqrt(s.var + eps);
        for (size_t j = 0; j < n; j++)
            y[AT(j)] = (x[AT(j)] - s.mean) * invstd * (weight ? weight[c] : 1) + (bias ? bias[c] : 0);
    }
}

void backward(size_t batch, size_t channels, size_t image, int training, double eps, const float *dy, const float *x,
              const float *running_mean, const float *running_var, const float *weight, float *dx, float *dweight,
              float *dbias) {
    size_t n = batch * image;
    for (size_t c = 0; c < channels; c++) {
        Statistics s = training ? of_batch(x, batch, channels, image, c) : (Statistics){running_mean[c], running_var[c]};
        SUM invstd = 1 / sqrt(s.var + eps), sum = 0, dot = 0;
        for (size_t j = 0; j < n; j++) {
            sum += dy[AT(j)];
            dot += dy[AT(j)] * ((x[AT(j)] - s.mean) * invstd);
        }
        for (size_t j = 0; j < n; j++) {
            SUM through_statistics = training ? (sum + (x[AT(j)] - s.mean) * invstd * dot) / n : 0;
            dx[AT(j)] = (weight ? weight[c] : 1) * invstd * (dy[AT(j)] - through_statistics);
        }
        dweight[c] = dot;
        dbias[c] = sum;
    }
}

static void answer(void) {
    Tensor x = load("x", "<f4"), dy = load("dy", "<f4"), weight = load("weight", "<f4"), bias = load("bias", "<f4");
    Tensor mean = load("running_mean", "<f4"), var = load("running_var", "<f4");
    if (!x.values || !dy.values) fail("x", "missing, or dy is");
    size_t batch = x.shape[0], channels = x.shape[1], image = x.count / batch / channels;
    int training = (int)load_scalar("training", "<i4");
    double eps = load_scalar("eps", "<f8"), momentum = load_scalar("momentum", "<f8");
    float *y = malloc(2 * (x.count + channels) * sizeof *y);
    if (!y) fail("y", "out of memory");
    float *dx = y + x.count, *dweight = dx + x.count, *dbias = dweight + channels;
    if (load_scalar("relu", "<i4") || load_scalar("channel_axis", "<i4") != 1) {
        decline("it takes only plain NCHW");
    } else if (training && x.count == channels) {
        decline("one value per channel has no variance");
    } else {
        forward(batch, channels, image, training, eps, momentum, x.values, mean.values, var.values, weight.values,
                bias.values, y);
        backward(batch, channels, image, training, eps, dy.values, x.values, mean.values, var.values, weight.values,
                 dx, dweight, dbias);
        save("y", x, y);
        save("dx", x, dx);
        save("dweight", weight, dweight);
        save("dbias", bias, dbias);
        save("new_running_mean", mean, mean.values);
        save("new_running_var", var, var.values);
    }
    void *owned[] = {x.values, dy.values, weight.values, bias.values, mean.values, var.values, y};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
}

int main(int count, char **arguments) {
    for (int i = 1; i < count; i++) {
        folder = arguments[i];
        answer();
    }
    if (count < 2) fprintf(stderr, "usage: %s CASE_FOLDER...\n", arguments[0]);
    return count < 2;
}
