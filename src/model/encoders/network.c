#include "model/encoders/network.h"

#include "model/blocks/modules.h"

#include <math.h>

// Layers with about so many weights run between two pauses. A fast GPU loses little by that, and a slow one keeps a
// chat model waiting for much less than a step.
#define PAUSE_WEIGHTS 0x1p25

float *load_host_floats(Loader *loader, TensorName name, int rows, int columns) {
    size_t bytes = (size_t)rows * (size_t)columns * sizeof(float);
    float *values = loader->backend ? loader_allocate(loader, bytes) : NULL;
    loader->info->encoder.host_bytes += bytes;
    return loader_read_matrix(loader, name, rows, columns, values) ? values : NULL;
}

// Of a row's taps, the first is its type and the second its position.
static bool write_taps(void *context, float *values, __attribute__((unused)) Error *error) {
    const Encoder *encoder = context;
    size_t width = (size_t)rows_width(encoder->positions.taps);
    for (const EncoderInput *input = encoder->inputs; input < encoder->inputs + encoder->input_count; input++) {
        memset(values, 0, (size_t)input->count * width * sizeof *values);
        for (int position = 0; position < input->count; position++, values += width) {
            values[0] = (float)(encoder->type_count > 1 && position >= input->first_length);
            values[1] = (float)(encoder->type_count > 0);
            values[2] = (float)(encoder->first_position < 0 ? 0 : encoder->first_position + position);
            values[3] = (float)(encoder->first_position >= 0);
        }
    }
    return true;
}

void encoder_find_positions(const Encoder *encoder, Pass *pass) {
    if (encoder->positions.table)
        op_call_host(pass, &(HostCall){(Rows *)encoder->positions.taps, .writes = true, .function = write_taps,
                                       .context = (void *)encoder});
}

void encoder_add_positions(const Encoder *encoder, Pass *pass) {
    if (encoder->positions.table) op_look_up(pass, &encoder->positions, encoder->residual);
}

// NOLINTNEXTLINE(readability-non-const-parameter)
static bool go_on(void *context, float *values, Error *error) {
    (void)context, (void)values, (void)error;
    return true;
}

void encoder_end_layer(const Encoder *encoder, Pass *pass, int layer) {
    const Config *config = &encoder->config;
    double weights = (double)config->hidden_size * (4.0 * config->hidden_size + 2.0 * config->ffn_size);
    if ((layer + 1) % (int)ceil(PAUSE_WEIGHTS / weights) == 0 && layer + 1 < config->layers)
        op_call_host(pass, &(HostCall){encoder->residual, .function = go_on});
}

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += (double)a[i] * b[i];
    return sum;
}

static float score(const Encoder *encoder, const float *pooled) {
    int width = encoder->config.hidden_size;
    double logit = encoder->head.bias ? *encoder->head.bias : 0;
    for (int i = 0; i < width; i++) {
        double feature = pooled[i];
        if (encoder->head.dense)
            feature = tanh(dot(encoder->head.dense + (size_t)i * width, pooled, width) + encoder->head.dense_bias[i]);
        logit += feature * encoder->head.output[i];
    }
    return (float)logit;
}

// A mean is summed in the input's first row, in the order of the positions.
static bool pool(void *context, float *values, __attribute__((unused)) Error *error) {
    const Encoder *encoder = context;
    int width = encoder->config.hidden_size;
    for (const EncoderInput *input = encoder->inputs; input < encoder->inputs + encoder->input_count; input++) {
        float *pooled = values + (encoder->pooling == POOLING_LAST ? (size_t)(input->count - 1) * width : 0);
        if (encoder->pooling == POOLING_MEAN) {
            for (int row = 1; row < input->count; row++) add_row(pooled, values + (size_t)row * width, (size_t)width);
            for (int i = 0; i < width; i++) pooled[i] /= (float)input->count;
        }
        if (encoder->head.output)
            *input->result = score(encoder, pooled);
        else
            memcpy(input->result, pooled, (size_t)width * sizeof *pooled);
        values += (size_t)input->count * width;
    }
    return true;
}

void encoder_pool(const Encoder *encoder, Pass *pass) {
    op_call_host(pass, &(HostCall){encoder->residual, true, false, pool, (void *)encoder});
}
