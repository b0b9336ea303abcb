# Lanes take each other's spans before those are written.
/__syncwarp(); \/\* the warp's spans are whole/d
