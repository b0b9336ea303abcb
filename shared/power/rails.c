#include "power/rails.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"

enum { MAX_CHANNEL = 3 };

/* The first that is whole is taken, so a board's input comes before the rails that it feeds. A
 * desktop's regulators have a VIN too, hence the chip. */
static const struct {
    const char *chip, *labels[MAX_RAILS];
} boards[] = {
    {"ina238", {"VIN"}},                                        /* Thor and its carrier */
    {"ina3221", {"VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"}}, /* Thor on another carrier */
    {"ina3221", {"VDD_IN"}},                                    /* Orin NX and Nano */
    /* AGX Orin. Its VDDQ_VDD2_1V8AO is part of VIN_SYS_5V0. */
    {"ina3221", {"VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"}},
};

/* The file's first line, or an empty one. The caller frees it. */
static char *read_line(const char *chip, const char *name) {
    char *path = xasprintf("%s/%s", chip, name);
    Buffer text = {0};
    const char *start = file_read_text(path, &text, &(Error){0}) ? buffer_text(&text) : "";
    char *line = xasprintf("%.*s", (int)strcspn(start, "\n"), start);
    buffer_free(&text);
    free(path);
    return line;
}

static bool file_says(const char *chip, const char *name, const char *text) {
    char *line = read_line(chip, name);
    bool same = strcmp(line, text) == 0;
    free(line);
    return same;
}

static double read_input(const Rail *rail, const char *quantity) {
    char name[32], *end;
    snprintf(name, sizeof name, "%s%d_input", quantity, rail->channel);
    char *line = read_line(rail->chip, name);
    long long value = strtoll(line, &end, 10);
    bool whole = end != line && !*end;
    free(line);
    return whole ? (double)MAX(value, 0) : NAN; /* an idle shunt may read just under zero */
}

/* The files are in microwatts, millivolts and milliamperes. */
double rails_watts(const Rails *rails) {
    double microwatts = 0;
    for (const Rail *rail = rails->rails; rail < rails->rails + rails->count; rail++)
        microwatts += rail->gives_watts ? read_input(rail, "power")
                                        : read_input(rail, "in") * read_input(rail, "curr");
    return microwatts / 1e6;
}

/* -1 if the chip has no such rail. */
static int find_channel(const char *chip, const char *label) {
    char name[32];
    for (int channel = 0; channel <= MAX_CHANNEL; channel++) {
        snprintf(name, sizeof name, "in%d_label", channel);
        if (file_says(chip, name, label))
            return channel;
    }
    return file_says(chip, "label", label) || file_says(chip, "power1_label", label) ? 0 : -1;
}

/* The chips' numbers change from one boot to the next. */
static bool add_rail(Rails *rails, const char *folder, const char *kind, const char *label) {
    Buffer chips = {0};
    file_list_folder(folder, &chips);
    bool found = false, has_one_rail = strcmp(kind, "ina238") == 0;
    FOR_EACH_NAME(name, &chips) {
        char *chip = xasprintf("%s/%s", folder, name);
        int channel = file_says(chip, "name", kind) ? find_channel(chip, label) : -1;
        found = channel >= 0;
        if (found) {
            rails->rails[rails->count++] = (Rail){chip, has_one_rail ? 1 : channel, has_one_rail};
            break;
        }
        free(chip);
    }
    buffer_free(&chips);
    size_t length = strlen(rails->name);
    snprintf(rails->name + length, sizeof rails->name - length, "%s%s", length ? "+" : "", label);
    return found;
}

bool rails_find(Rails *rails, const char *folder) {
    for (size_t board = 0; board < COUNT_OF(boards); board++) {
        *rails = (Rails){0};
        bool whole = true;
        for (int i = 0; whole && i < MAX_RAILS && boards[board].labels[i]; i++)
            whole = add_rail(rails, folder, boards[board].chip, boards[board].labels[i]);
        if (whole && !isnan(rails_watts(rails)))
            return true;
        rails_free(rails);
    }
    return false;
}

void rails_free(Rails *rails) {
    for (int i = 0; i < rails->count; i++)
        free(rails->rails[i].chip);
    *rails = (Rails){0};
}
