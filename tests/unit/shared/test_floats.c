#include "base/floats.h"
#include "tests/unit/unit.h"

static unsigned narrow(int format, float x) {
    return format == 0 ? e2m1_from_float(x) : format == 1 ? e4m3_from_float(x) : f16_from_float(x);
}

static float widen(int format, unsigned code) {
    return format == 0   ? e2m1_to_float(code)
           : format == 1 ? e4m3_to_float(code)
                         : f16_to_float(code);
}

static const struct {
    unsigned largest, sign;
    float least_value, largest_value;
} formats[] = {{7, 8, 0.5f, 6}, {0x7E, 0x80, 0x1p-9f, 448}, {0x7BFF, 0x8000, 0x1p-24f, 65504}};

TEST_EACH(every_value_rounds_to_nearest_with_ties_to_even, 3) {
    ck_assert_float_eq(widen(_i, 1), formats[_i].least_value);
    ck_assert_float_eq(widen(_i, formats[_i].largest), formats[_i].largest_value);
    ck_assert_uint_eq(narrow(_i, INFINITY), formats[_i].largest);
    for (unsigned code = 0; code < formats[_i].largest; code++) {
        float low = widen(_i, code), high = widen(_i, code + 1), tie = (low + high) / 2;
        bool right = narrow(_i, low) == code && narrow(_i, -low) == (code | formats[_i].sign) &&
                     narrow(_i, nextafterf(tie, 0)) == code && narrow(_i, tie) == code + code % 2 &&
                     narrow(_i, nextafterf(tie, high)) == code + 1;
        if (!right)
            ck_abort_msg("code %u", code);
    }
}
