hearth_library(server hearth_chat dependency::uv dependency::llhttp)
