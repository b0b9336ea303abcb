#include "grammar/numeral.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

enum { WHOLE_DIGITS = 19, PLACES = 18, ALL_DIGITS = WHOLE_DIGITS + PLACES };
enum { UNBOUNDED_DIGITS = 40, EXPONENT_DIGITS = 3, MAX_EXPONENT = 260 }; /* a finite double */
enum { AT_START, AFTER_SIGN, AFTER_ZERO, IN_WHOLE, IN_FRACTION, AFTER_E, IN_EXPONENT };

#define ONE ((Decimal)1000000000000000000)
#define BEYOND (ONE * ONE * 10) /* the least magnitude with too many digits */

static Decimal power_of_ten(int exponent) {
    Decimal power = exponent >= PLACES ? ONE : 1;
    for (int i = exponent >= PLACES ? PLACES : 0; i < exponent; i++)
        power *= 10;
    return power;
}

/* magnitude * 10^exponent, rounded down, and at most BEYOND. */
static Decimal scaled(Decimal magnitude, int exponent, bool *exact) {
    Decimal power = power_of_ten(MIN(abs(exponent), ALL_DIGITS));
    *exact = exponent >= 0 || magnitude % power == 0;
    if (exponent < 0)
        return magnitude / power;
    return magnitude >= BEYOND / power ? BEYOND : magnitude * power;
}

/* By its shortest spelling, which is what the schema's author meant: 0.1 is one tenth. */
static Decimal decimal_of_double(double value, bool round_up, bool *exact) {
    Decimal magnitude = 0;
    *exact = true;
    if (!(fabs(value) < 1e19)) {
        magnitude = BEYOND;
    } else if (value == floor(value)) {
        magnitude = (Decimal)fabs(value) * ONE;
    } else {
        char text[32], *at = text;
        int places = 13;
        do
            snprintf(text, sizeof text, "%.*e", ++places, fabs(value));
        while (places < 16 && strtod(text, NULL) != fabs(value));
        for (; *at != 'e'; at++)
            magnitude = *at == '.' ? magnitude : 10 * magnitude + (*at - '0');
        magnitude = scaled(magnitude, (int)strtol(at + 1, NULL, 10) - places + PLACES, exact);
        magnitude += !*exact && round_up == (value > 0);
    }
    return value < 0 ? -magnitude : magnitude;
}

static Decimal decimal_of(json_object *number, bool round_up, bool *exact) {
    if (!json_object_is_type(number, json_type_int))
        return decimal_of_double(json_object_get_double(number), round_up, exact);
    int64_t value = json_object_get_int64(number);
    *exact = true;
    return MIN(BEYOND, ONE * (value < 0 ? (Decimal)value : json_object_get_uint64(number)));
}

NumberRange range_of_all(bool integer) {
    return (NumberRange){-BEYOND, BEYOND, integer ? ONE : 1, integer, false};
}

void range_limit(NumberRange *range, json_object *bound, bool upper, bool exclusive) {
    bool exact;
    Decimal limit = decimal_of(bound, !upper, &exact);
    if (exclusive && range->integer) {
        limit += !exact ? 0 : upper ? -1 : 1;
    } else if (exclusive) { /* clients read doubles, so it must differ from the bound as one */
        double next = nextafter(json_object_get_double(bound), upper ? -INFINITY : INFINITY);
        limit = decimal_of_double(next, !upper, &exact);
    }
    if (upper)
        range->most = MIN(range->most, limit);
    else
        range->least = MAX(range->least, limit);
    range->bounded = true;
}

bool range_limit_to_multiples(NumberRange *range, json_object *step) {
    bool exact;
    Decimal size = decimal_of(step, true, &exact), divisor = range->step;
    if (!exact || size <= 0)
        return false;
    for (Decimal other = size; other;) {
        Decimal rest = divisor % other;
        divisor = other;
        other = rest;
    }
    if (size / divisor >= BEYOND / range->step)
        return false;
    range->step *= size / divisor;
    range->bounded = true;
    return true;
}

static bool meets(const NumberRange *range, Decimal least, Decimal most) {
    least = MAX(least, MAX(range->least, 1 - BEYOND));
    most = MIN(most, MIN(range->most, BEYOND - 1));
    if (least > most)
        return false;
    Decimal excess = most % range->step;
    return most - (excess < 0 ? excess + range->step : excess) >= least;
}

bool range_is_empty(const NumberRange *range) {
    return !meets(range, -BEYOND, BEYOND);
}

/* For a value that was rounded to `below` and `above`. */
static bool holds_between(const NumberRange *range, Decimal below, Decimal above) {
    if (below == above && -BEYOND < below && below < BEYOND)
        return meets(range, below, above);
    return range->step == 1 && range->least <= below && above <= range->most &&
           range->least < BEYOND && -BEYOND < range->most;
}

bool range_has_at_least(const NumberRange *range, uint32_t count) {
    Decimal gaps = (Decimal)count - 1;
    return gaps <= 0 || ((range->most - range->least) / range->step >= gaps &&
                         meets(range, range->least + gaps * range->step, range->most));
}

bool range_holds(const NumberRange *range, json_object *number) {
    bool exact;
    double value = json_object_get_double(number);
    if (!range->bounded)
        return isfinite(value) && (!range->integer || value == floor(value));
    return isfinite(value) && holds_between(range, decimal_of(number, false, &exact),
                                            decimal_of(number, true, &exact));
}

static Decimal magnitude_of(const Numeral *numeral) {
    Decimal magnitude;
    memcpy(&magnitude, numeral->magnitude, sizeof magnitude);
    return magnitude;
}

/* Minus zero does not count, or a range from 0 up would let a minus sign in. */
static bool meets_magnitudes(const NumberRange *range, bool negative, Decimal least, Decimal most) {
    return negative ? meets(range, -most, -MAX(least, 1)) : meets(range, least, most);
}

static bool has_value_in(const NumberRange *range, const Numeral *numeral) {
    if (!range->bounded)
        return true;
    bool exact = true;
    int exponent = numeral->exponent_negative ? -numeral->exponent : numeral->exponent;
    Decimal size = magnitude_of(numeral);
    size = size ? scaled(size, exponent, &exact) : 0;
    return numeral->negative ? holds_between(range, -size - !exact, -size)
                             : holds_between(range, size, size + !exact);
}

static bool exponent_can_end(const NumberRange *range, Numeral numeral) {
    if (numeral.exponent > MAX_EXPONENT)
        return false;
    if (numeral.digits && has_value_in(range, &numeral))
        return true;
    numeral.exponent *= 10;
    numeral.digits++;
    for (int digit = 0; digit < 10 && numeral.digits <= EXPONENT_DIGITS; digit++) {
        if (exponent_can_end(range, numeral))
            return true;
        numeral.exponent++;
    }
    return false;
}

/* Digits are taken only if they could do without an exponent: under a maximum of 1, a model that
 * began "50" would have to make something else of it. */
static bool can_end(const NumberRange *range, const Numeral *numeral) {
    if (numeral->phase >= AFTER_E) {
        Numeral negated = *numeral;
        negated.exponent_negative = true;
        return exponent_can_end(range, *numeral) ||
               (numeral->phase == AFTER_E && exponent_can_end(range, negated));
    }
    if (!range->bounded)
        return true;
    if (numeral->phase == AFTER_SIGN)
        return meets_magnitudes(range, true, 0, BEYOND);
    Decimal least = magnitude_of(numeral);
    Decimal width = numeral->phase == IN_FRACTION ? power_of_ten(PLACES - numeral->digits) : ONE;
    int more = numeral->phase == IN_WHOLE ? WHOLE_DIGITS - numeral->digits : 0;
    while (!meets_magnitudes(range, numeral->negative, least, least + width - 1)) {
        if (more-- == 0)
            return false;
        least *= 10;
        width *= 10;
    }
    return true;
}

static bool add_digit(const NumberRange *range, Numeral *numeral, int digit) {
    if (numeral->phase == AFTER_ZERO)
        return false;
    if (numeral->phase >= AFTER_E) {
        numeral->phase = IN_EXPONENT;
        numeral->exponent = (uint16_t)(10 * numeral->exponent + digit);
        return ++numeral->digits <= EXPONENT_DIGITS;
    }
    if (numeral->phase < AFTER_ZERO)
        numeral->phase = digit ? IN_WHOLE : AFTER_ZERO;
    if (!range->bounded)
        return ++numeral->digits <= UNBOUNDED_DIGITS;
    bool fraction = numeral->phase == IN_FRACTION;
    if (++numeral->digits > (fraction ? PLACES : WHOLE_DIGITS))
        return false;
    Decimal magnitude = magnitude_of(numeral);
    magnitude = fraction ? magnitude + digit * power_of_ten(PLACES - numeral->digits)
                         : 10 * magnitude + digit * ONE;
    memcpy(numeral->magnitude, &magnitude, sizeof magnitude);
    return true;
}

bool numeral_step(const NumberRange *range, Numeral *numeral, int byte) {
    int phase = numeral->phase;
    bool may_go_on = !range->integer && numeral->digits;
    if (byte >= '0' && byte <= '9')
        return add_digit(range, numeral, byte - '0') && can_end(range, numeral);
    if (byte == '-' && phase == AT_START) {
        numeral->phase = AFTER_SIGN;
        numeral->negative = true;
    } else if (byte == '.' && may_go_on && phase < IN_FRACTION) {
        numeral->phase = IN_FRACTION;
    } else if ((byte == 'e' || byte == 'E') && may_go_on && phase < AFTER_E) {
        numeral->phase = AFTER_E;
    } else if ((byte == '-' || byte == '+') && phase == AFTER_E) {
        numeral->phase = IN_EXPONENT;
        numeral->exponent_negative = byte == '-';
    } else {
        return false;
    }
    numeral->digits = 0;
    return can_end(range, numeral);
}

bool numeral_is_whole(const NumberRange *range, const Numeral *numeral) {
    return numeral->digits && has_value_in(range, numeral);
}
