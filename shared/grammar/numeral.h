/* JSON numbers within bounds, a byte at a time. A byte is taken only if some number in the range
 * begins so. Bounds are compared as decimals with 19 digits before the point and 18 after it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/json.h"

typedef __int128 Decimal; /* in units of 1e-18 */

typedef struct {
    Decimal least, most, step; /* it holds the multiples of `step` from `least` to `most` */
    bool integer;              /* written with no fraction or exponent */
    bool bounded;
} NumberRange;

NumberRange range_of_all(bool integer);
void range_limit(NumberRange *range, json_object *bound, bool upper, bool exclusive);
/* False if the step is not positive, or is too fine or too large. */
bool range_limit_to_multiples(NumberRange *range, json_object *step);
bool range_is_empty(const NumberRange *range);
bool range_has_at_least(const NumberRange *range, uint32_t count);
bool range_holds(const NumberRange *range, json_object *number);

/* How much of a number has been read; zeroed at first. It has no padding, as it is hashed. */
typedef struct {
    uint32_t magnitude[4]; /* a Decimal, kept only if the range is bounded */
    uint16_t phase, digits, exponent;
    bool negative, exponent_negative;
} Numeral;

bool numeral_step(const NumberRange *range, Numeral *numeral, int byte);
bool numeral_is_whole(const NumberRange *range, const Numeral *numeral);
