#include "consumption.h"

#include <math.h>
#include <stdio.h>

#include "base/clock.h"

static Energy read_energy(const Stretch *stretch) {
    if (stretch->meter || !stretch->client->is_coppice)
        return meter_read(stretch->meter);
    json_object *status = client_get_status(stretch->client, &(Error){0});
    const json_object *figures = json_member(status, "energy");
    Energy energy = {.joules = json_number(figures, "joules", NAN),
                     .seconds = json_number(figures, "seconds", NAN)};
    snprintf(energy.source, sizeof energy.source, "%s", json_text(figures, "source", ""));
    json_object_put(status);
    return energy;
}

/* The readings lie outside the timed stretch, so a slow answer can't spoil their cover of it. */
Stretch stretch_begin(Client *client, Meter *meter) {
    Stretch stretch = {.client = client, .meter = meter};
    stretch.before = read_energy(&stretch);
    stretch.began_ms = clock_ms();
    return stretch;
}

Consumption stretch_end(const Stretch *stretch) {
    double seconds = (clock_ms() - stretch->began_ms) / 1e3;
    Energy after = read_energy(stretch);
    Consumption consumption = {.watts = energy_mean_watts(&stretch->before, &after, seconds)};
    consumption.joules = consumption.watts * seconds;
    snprintf(consumption.source, sizeof consumption.source, "%s", after.source);
    return consumption;
}

json_object *consumption_put(json_object *results, const Consumption *consumption, double tokens) {
    if (isnan(consumption->watts))
        return NULL;
    json_object *energy = json_put_object(results, "energy");
    json_put_text(energy, "source", consumption->source);
    json_put_number(energy, "watts", consumption->watts);
    json_put_number(energy, "joules", consumption->joules);
    json_put_number(energy, "tokens_per_joule", tokens / consumption->joules);
    return energy;
}
