#include "backend/cpu/ops/rotation.h"

#include "backend/cpu/ops/elementary.h"

RopePlace rope_place_of(SpanRow at) {
    int position = at.span->rotations ? at.span->rotations[at.index] : at.span->first_position + at.index;
    ImageRow image = image_row_at(at.span, at.index);
    return (RopePlace){{(float)position, (float)(position + image.down), (float)(position + image.across)}};
}

void rotation_find(const Rope *rope, RopePlace place, Rotation *rotation) {
    for (int i = 0; i < rope->pair_count; i++) {
        int axis = rope->axes == ROPE_INTERLEAVED ? i % 3 : 0;
        if (rope->axes == ROPE_HALVES) axis = i < rope->pair_count / 2 ? 1 : 2;
        SineCosine pair = elementary_sincos(place.axes[axis] * rope->frequencies->values[i]);
        rotation->cosines[i] = (float)pair.cosine * rope->magnitude;
        rotation->sines[i] = (float)pair.sine * rope->magnitude;
    }
}

void rotation_apply(const Rope *rope, const Rotation *rotation, float *head) {
    ptrdiff_t stride = rope->adjacent_pairs ? 2 : 1, partner = rope->adjacent_pairs ? 1 : rope->pair_count;
    for (int i = 0; i < rope->pair_count; i++, head += stride) {
        float x = head[0], y = head[partner];
        head[0] = x * rotation->cosines[i] - y * rotation->sines[i];
        head[partner] = y * rotation->cosines[i] + x * rotation->sines[i];
    }
}
