hearth_library(engine hearth_model)
