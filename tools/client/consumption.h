/* The energy that a stretch of a benchmark takes, by a Coppice server's meter or by one here. */
#pragma once

#include "client.h"
#include "power/meter.h"

typedef struct {
    Client *client;
    Meter *meter; /* NULL: the server's */
    Energy before;
    double began_ms;
} Stretch;

/* NaN where no sensor covered the stretch. */
typedef struct {
    char source[64];
    double watts, joules;
} Consumption;

Stretch stretch_begin(Client *client, Meter *meter);
Consumption stretch_end(const Stretch *stretch);

/* Adds `energy`, with `source`, `watts`, `joules` and `tokens_per_joule`, unless it is unknown.
 * Returns it, or NULL. */
json_object *consumption_put(json_object *results, const Consumption *consumption, double tokens);
