#include "base/config_file.h"

#include <ctype.h>
#include <string.h>

#include "base/arguments.h"
#include "base/file.h"
#include "base/memory.h"

#define NO_BREAK_SPACE "\xC2\xA0" /* as in a line that was pasted from a web page */

static char *skip_blanks(char *text) {
    while (isblank((unsigned char)*text) || strncmp(text, NO_BREAK_SPACE, 2) == 0)
        text += isblank((unsigned char)*text) ? 1 : 2;
    return text;
}

static bool ends_in_blank(const char *text, size_t length) {
    return (length >= 1 && isblank((unsigned char)text[length - 1])) ||
           (length >= 2 && memcmp(text + length - 2, NO_BREAK_SPACE, 2) == 0);
}

/* A comment starts at a # after a blank, outside the strings of a value that is JSON. */
static size_t length_before_comment(const char *text) {
    bool is_json = strpbrk(text, "{#") && *strpbrk(text, "{#") == '{', in_string = false;
    size_t at = 0;
    for (; text[at]; at++) {
        if (in_string && text[at] == '\\' && text[at + 1])
            at++;
        else if (is_json && text[at] == '"')
            in_string = !in_string;
        else if (!in_string && text[at] == '#' && (!at || ends_in_blank(text, at)))
            break;
    }
    while (ends_in_blank(text, at))
        at -= isblank((unsigned char)text[at - 1]) ? 1 : 2;
    return at;
}

/* No shell has seen the value, and a folder named ~ is never what was meant. */
static const char *keep_with_home(const char *value) {
    size_t name = strcspn(value, "=/");
    size_t start = value[name] == '=' ? name + 1 : 0;
    const char *home = variable_read("HOME");
    return argument_keep(home && strncmp(value + start, "~/", 2) == 0
                             ? xasprintf("%.*s%s%s", (int)start, value, home, value + start + 1)
                             : xstrdup(value));
}

/* Quotes around the whole value are dropped, and nothing within them is special. */
static bool parse_value(char *text, ConfigEntry *entry, Error *error) {
    if (*text == '"' || *text == '\'') {
        char *end = strchr(text + 1, *text);
        if (!end)
            return error_set(error, "a quote is not closed");
        const char *rest = skip_blanks(end + 1);
        if (*rest && *rest != '#')
            return error_set(error, "there is more after the closing quote; a value with quotes "
                                    "inside it needs none around it");
        *end = '\0';
        text++;
    } else {
        text[length_before_comment(text)] = '\0';
    }
    entry->value = keep_with_home(argument_trim(text));
    return *entry->value || error_set(error, "the value is missing; give one, or remove the line");
}

/* `kv-dtype`, `--kv-dtype`, `KV_DTYPE` and `COPPICE_KV_DTYPE` are one name. */
static bool parse_line(char *text, ConfigEntry *entry, Error *error) {
    char *name = text + strspn(text, "-"), *end = name;
    for (; isalnum((unsigned char)*end) || *end == '-' || *end == '_'; end++)
        *end = (char)(*end == '_' ? '-' : tolower((unsigned char)*end));
    char *sign = skip_blanks(end);
    if (end == name || (*sign != '=' && *sign != ':'))
        return error_set(error, "expected NAME = VALUE, such as port = 8080");
    *end = '\0';
    if (strncmp(name, "coppice-", strlen("coppice-")) == 0)
        name += strlen("coppice-");
    entry->name = argument_keep(xstrdup(name));
    return parse_value(skip_blanks(sign + 1), entry, error);
}

bool config_file_read(ConfigFile *file, const char *path, Error *error) {
    file->path = path;
    file->count = 0;
    AUTO(buffer_free) Buffer text = {0};
    if (!file_read_utf8(path, &text, error))
        return false;
    char *next = text.data;
    for (int line = 1; next && *next; line++) {
        char *start = skip_blanks(next), *end = start + strcspn(start, "\r\n");
        next = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
        *end = '\0';
        if (!*start || *start == '#' || *start == ';')
            continue;
        if (file->count == MAX_CONFIG_ENTRIES)
            return error_set(error, "%s:%d: a file has at most %d settings", path, line,
                             MAX_CONFIG_ENTRIES);
        ConfigEntry *entry = &file->entries[file->count++];
        entry->line = line;
        if (!parse_line(start, entry, error))
            return error_wrap(error, "%s:%d", path, line);
    }
    return true;
}
