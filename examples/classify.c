/* Runs a classifier with no Python and no allocation, and prints its best class.
 *
 *   devmem build model.onnx -o classifier --c
 *   cc -I. classify.c classifier.o -o classify
 *   ./classify classifier.weights image.f32 [scores.f32]
 *
 * The model's input is called "image", and its output "scores". The files hold raw floats. */
#include <stdio.h>

#include "classifier.h"

static _Alignas(CLASSIFIER_ALIGNMENT) char weights[CLASSIFIER_WEIGHTS_BYTES];
static _Alignas(CLASSIFIER_ALIGNMENT) char arena[CLASSIFIER_ARENA_BYTES];
static float image[CLASSIFIER_IN_IMAGE_ELEMENTS], scores[CLASSIFIER_OUT_SCORES_ELEMENTS];

static int transfer(const char *path, const char *mode, void *data, size_t size)
{
    FILE *file = fopen(path, mode);
    size_t done = !file ? 0 : *mode == 'r' ? fread(data, 1, size, file) : fwrite(data, 1, size, file);
    if (file && !fclose(file) && done == size)
        return 1;
    fprintf(stderr, "Cannot %s %zu bytes of %s.\n", *mode == 'r' ? "read" : "write", size, path);
    return 0;
}

int main(int count, char **arguments)
{
    if (count < 3) {
        fprintf(stderr, "Usage: %s WEIGHTS IMAGE [SCORES]\n", arguments[0]);
        return 2;
    }
    if (!transfer(arguments[1], "rb", weights, sizeof weights)
        || !transfer(arguments[2], "rb", image, sizeof image))
        return 1;
    int status = classifier_run(weights, sizeof weights, arena, sizeof arena, image, scores);
    if (status) {
        fprintf(stderr, "%s\n", classifier_error(status));
        return 1;
    }
    size_t best = 0;
    for (size_t k = 1; k < CLASSIFIER_OUT_SCORES_ELEMENTS; k++)
        best = scores[k] > scores[best] ? k : best;
    printf("class %zu, with a score of %g\n", best, scores[best]);
    return count > 3 && !transfer(arguments[3], "wb", scores, sizeof scores);
}
