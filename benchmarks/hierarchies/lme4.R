# One fit by lme4 of a file with the columns rater, rated, y and perhaps x. It prints a table.
suppressMessages(library(lme4))
rows <- read.csv(commandArgs(TRUE)[1])
formula <- if ("x" %in% names(rows)) y ~ x + (1 | rater) + (1 | rated) else y ~ (1 | rater) + (1 | rated)
invisible(suppressMessages(lmer(formula, rows[1:2000, ], REML = FALSE)))  # loads the code
seconds <- system.time(fit <- lmer(formula, rows, REML = FALSE))[["elapsed"]]
fixed <- coef(summary(fit))
sds <- as.data.frame(VarCorr(fit))
write.csv(data.frame(
  name = c(c("intercept", "slope")[seq_len(nrow(fixed))], "sd_raters", "sd_rated", "sd_noise", "seconds"),
  value = c(fixed[, 1], sds$sdcor[match(c("rater", "rated", "Residual"), sds$grp)], seconds),
  error = c(fixed[, 2], NA, NA, NA, NA)
), row.names = FALSE)
