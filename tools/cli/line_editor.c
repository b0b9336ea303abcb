#include "line_editor.h"

#include <histedit.h>
#include <locale.h>
#include <poll.h>
#include <unistd.h>

#include "base/memory.h"

enum { PASTE_GAP_MS = 20, HISTORY_LENGTH = 1000 };

struct LineEditor {
    EditLine *line;
    History *history;
    volatile sig_atomic_t *interrupted;
    bool in_paste;
};

static char *prompt(EditLine *line) {
    LineEditor *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor->in_paste ? "  " : "> ";
}

LineEditor *line_editor_new(volatile sig_atomic_t *interrupted) {
    /* Messages are UTF-8, and libedit drops whatever the locale can't decode. */
    setlocale(LC_CTYPE, "C.UTF-8");
    LineEditor *editor = xcalloc(1, sizeof *editor);
    editor->interrupted = interrupted;
    editor->line = el_init("coppice", stdin, stderr, stderr);
    editor->history = history_init();
    REQUIRE(editor->line && editor->history);
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_LENGTH);
    history(editor->history, &event, H_SETUNIQUE, 1);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_PROMPT, prompt);
    el_set(editor->line, EL_HIST, history, editor->history);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_SIGNAL, 1);
    static const char *const keys[][2] = {
        {"^I", "ed-insert"},           {"^R", "em-inc-search-prev"},
        {"^W", "ed-delete-prev-word"}, {"\\e[3~", "ed-delete-next-char"},
        {"\\e[1;5D", "ed-prev-word"},  {"\\e[1;5C", "em-next-word"},
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        el_set(editor->line, EL_BIND, keys[i][0], keys[i][1], NULL);
    el_source(editor->line, NULL); /* ~/.editrc */
    return editor;
}

void line_editor_free(LineEditor *editor) {
    el_end(editor->line);
    history_end(editor->history);
    free(editor);
}

bool line_editor_read(LineEditor *editor, Buffer *text) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    buffer_truncate(text, 0);
    editor->in_paste = false;
    do {
        int length;
        const char *line = el_gets(editor->line, &length);
        if (*editor->interrupted) {
            const LineInfo *typed = el_line(editor->line);
            bool had_text = text->length > 0 || typed->lastchar > typed->buffer;
            buffer_truncate(text, 0);
            return had_text;
        }
        if (!line)
            return text->length > 0;
        buffer_add_text(text, line);
        /* Back to raw mode, or the rest of a paste would be echoed twice and its long lines cut. */
        el_set(editor->line, EL_PREP_TERM, 1);
        editor->in_paste = poll(&input, 1, PASTE_GAP_MS) > 0;
    } while (editor->in_paste);
    el_set(editor->line, EL_PREP_TERM, 0);
    if (text->length > 0 && text->data[text->length - 1] == '\n')
        buffer_truncate(text, text->length - 1);
    if (text->length > 0)
        history(editor->history, &(HistEvent){0}, H_ENTER, text->data);
    return true;
}
