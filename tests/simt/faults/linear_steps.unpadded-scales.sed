# The last tiles of an input's scales keep whatever they held after the last token.
/as<uint32_t>(strip_word(form, row, step)) = 0;/s/as<.*/;/
