# Everything for a build without root. conda-forge has no Gloo, so ranks on CPUs are threads, not processes.
name: shoal
channels: [conda-forge, nodefaults]
dependencies:
  - cxx-compiler
  - meson
  - ninja
  - pkg-config
  - python>=3.11
  - fmt
  - zlib
  - libpng
  - libjpeg-turbo
  - nlohmann_json
  - cli11
  - doctest
  - onednn=*=omp*
