#include "base/arguments.h"

#include <ctype.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/memory.h"

const char *argument_keep(char *text) {
    static char **kept; /* and so reachable, for a leak checker */
    static size_t count;
    kept = xrealloc(kept, (count + 1) * sizeof *kept);
    return kept[count++] = text;
}

const char *argument_part(const char *text, size_t length) {
    while (length && isspace((unsigned char)*text))
        text++, length--;
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    return text[length] ? argument_keep(xasprintf("%.*s", (int)length, text)) : text;
}

const char *argument_trim(const char *text) {
    return argument_part(text, strlen(text));
}

bool argument_asks_for_help(const char *text) {
    return strcmp(text, "--help") == 0 || strcmp(text, "-h") == 0;
}

const char *variable_read(const char *name) {
    const char *value = argument_trim(getenv(name) ?: "");
    return *value ? value : NULL;
}

char *state_folder(void) {
    const char *state = variable_read("XDG_STATE_HOME"), *home = getenv("HOME");
    return state && *state == '/' ? xasprintf("%s/coppice", state)
           : home && *home        ? xasprintf("%s/.local/state/coppice", home)
                                  : NULL;
}

/* Suggestions */

enum { MAX_NAME = 63 };

static bool are_alike(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b) ||
           ((a == '-' || a == '_') && (b == '-' || b == '_'));
}

/* The Damerau-Levenshtein distance, in its restricted form. */
static int count_edits(const char *a, int rows, const char *b, int columns) {
    int edits[MAX_NAME + 1][MAX_NAME + 1];
    for (int i = 0; i <= rows; i++) {
        for (int j = 0; j <= columns; j++) {
            int least = i + j;
            if (i && j)
                least = MIN(MIN(edits[i - 1][j], edits[i][j - 1]) + 1,
                            edits[i - 1][j - 1] + !are_alike(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && are_alike(a[i - 1], b[j - 2]) && are_alike(a[i - 2], b[j - 1]))
                least = MIN(least, edits[i - 2][j - 2] + 1);
            edits[i][j] = least;
        }
    }
    return edits[rows][columns];
}

void suggestion_offer(Suggestion *suggestion, const char *name) {
    if (suggestion->length > MAX_NAME || strlen(name) > MAX_NAME)
        return;
    int typed = (int)suggestion->length, length = (int)strlen(name);
    int edits = count_edits(suggestion->typed, typed, name, length);
    /* A slip, or else a name that was cut short or drawn out, as `key` or `model-path`. */
    bool is_near = edits <= MIN(typed, length) / 3 ||
                   (edits == abs(typed - length) && 3 * MIN(typed, length) > MAX(typed, length));
    if (is_near && (!suggestion->best || edits < suggestion->edits))
        suggestion->best = name, suggestion->edits = edits;
}

/* Whole command lines */

static const char *name_of(const Flag *flag) {
    return flag->name + strspn(flag->name, "-");
}

static bool assign(const Flag *flag, const char *text, Error *error) {
    if (flag->is_on)
        return (*flag->is_on = !text) || error_set(error, "--%s takes no value", name_of(flag));
    if (!text)
        return error_set(error, "--%s needs a value: %s", name_of(flag), flag->value);
    char *end;
    if (flag->text) {
        *flag->text = text;
    } else if (flag->repeats) {
        if (flag->repeats->count == MAX_FLAG_REPEATS)
            return error_set(error, "--%s is given more than %d times", name_of(flag),
                             MAX_FLAG_REPEATS);
        flag->repeats->texts[flag->repeats->count++] = text;
    } else if (flag->count) {
        long count = strtol(text, &end, 10);
        if (*end || count < 1 || count > INT_MAX)
            return error_set(error, "%s '%s': expected a whole number from 1", flag->name, text);
        *flag->count = (int)count;
    } else {
        *flag->number = strtod(text, &end);
        if (*end || end == text || !isfinite(*flag->number) || *flag->number < 0)
            return error_set(error, "%s '%s': expected a number from 0", flag->name, text);
    }
    return true;
}

static bool take_operand(const Syntax *syntax, const char *text, Error *error) {
    if (syntax->operands)
        buffer_printf(syntax->operands, " %s", text);
    else if (syntax->operand && !*syntax->operand)
        *syntax->operand = text;
    else if (*text)
        return error_set(error, "unexpected argument '%s'", text);
    else
        return error_set(error, "an argument is blank, as when a script from Windows has a CR "
                                "after a line's last backslash");
    return true;
}

static const Flag *find_flag(const Flag *const tables[2], const char *typed, int length,
                             Error *error) {
    size_t dashes = strspn(typed, "-");
    Suggestion meant = {.typed = typed + dashes, .length = length - dashes};
    for (int i = 0; i < 2; i++) {
        for (const Flag *flag = tables[i]; flag && flag->name; flag++) {
            const char *name = name_of(flag);
            if (dashes == 2 && strlen(name) == meant.length &&
                !memcmp(meant.typed, name, meant.length))
                return flag;
            suggestion_offer(&meant, name);
        }
    }
    if (meant.best)
        error_format(error, "unknown option '%.*s'; did you mean --%s?", length, typed, meant.best);
    else
        error_format(error, "unknown option '%.*s'; --help lists them", length, typed);
    return NULL;
}

bool arguments_scan(const Syntax *syntax, const Flag *more, int count, char **arguments, bool *help,
                    Error *error) {
    bool ok = true;
    for (int i = 0; ok && i < count; i++) {
        const char *text = argument_trim(arguments[i]);
        if ((*help = argument_asks_for_help(text)))
            break;
        if (text[0] != '-') {
            ok = take_operand(syntax, text, error);
            continue;
        }
        int length = (int)strcspn(text, "=");
        const Flag *flag = find_flag((const Flag *[]){syntax->flags, more}, text, length, error);
        const char *value = text[length] ? text + length + 1 : NULL;
        if (!value && flag && !flag->is_on && ++i < count)
            value = arguments[i];
        ok = flag && assign(flag, value ? argument_trim(value) : NULL, error);
    }
    return ok;
}
