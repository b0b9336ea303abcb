#pragma once

/* The release, such as "0.1.0". Services of different versions refuse each other. */
extern const char coppice_version[];
