#pragma once

/// The project's one version number. CMake and pip read it from this line.
#define GATHEROPS_VERSION "0.3.1"
