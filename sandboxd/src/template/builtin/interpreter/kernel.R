# Runs code in one lasting R process, as its console would. usage: Rscript kernel.R REQUESTS-FD EVENTS-FD
# The kernel's names are out of the cells' reach, and a cell's names do not hide R's own from the kernel.
local(envir = new.env(parent = baseenv()), {
  pipes <- paste0("/dev/fd/", commandArgs(trailingOnly = TRUE))
  plots <- tempfile("plots")
  devices <- integer()
  opened <- 0
  # R gives this as the caller of whatever a cell does at its top level.
  top_call <- quote(eval(expressions[[index]], globalenv()))

  # The pipe is opened each time, because a cell may call closeAllConnections().
  emit <- function(...) {
    events <- file(pipes[2], "w", raw = TRUE)
    on.exit(close(events))
    writeLines(jsonlite::toJSON(list(...), auto_unbox = TRUE, digits = NA, na = "null"), events, useBytes = TRUE)
  }

  receive <- function() {
    requests <- file(pipes[1], "r", raw = TRUE)
    on.exit(close(requests))
    line <- readLines(requests, n = 1, encoding = "UTF-8")
    if (length(line) == 0) quit(save = "no")
    jsonlite::parse_json(line)
  }

  # R calls this for a plot if the cell has opened no device of its own. Each page becomes a file.
  open_device <- function(...) {
    opened <<- opened + 1
    dir.create(plots, showWarnings = FALSE, recursive = TRUE)
    pages <- file.path(plots, sprintf("%09d-%%09d.png", opened))
    inches <- c(getOption("repr.plot.width", 7), getOption("repr.plot.height", 7))
    grDevices::png(pages, width = inches[1], height = inches[2], units = "in", res = 120, type = "cairo")
    devices <<- c(devices, grDevices::dev.cur())
  }

  emit_plots <- function() {
    # Closing a device writes its last page. A device of the cell's own may have taken the number of a closed one.
    for (device in intersect(devices, grDevices::dev.list())) {
      path <- attr(.Devices[[device]], "filepath")
      if (isTRUE(startsWith(as.character(path), plots))) grDevices::dev.off(device)
    }
    devices <<- integer()
    for (page in list.files(plots, full.names = TRUE)) {
      encoded <- jsonlite::base64_enc(readBin(page, "raw", file.size(page)))
      unlink(page)
      emit(type = "result", is_main_result = FALSE, png = gsub("\n", "", encoded, fixed = TRUE))
    }
  }

  # Printing from the global environment finds the methods that cells have defined.
  show <- function(value) eval(quote(print(value)), list(value = value), globalenv())

  emit_value <- function(value) {
    text <- paste(utils::capture.output(invisible(show(value))), collapse = "\n")
    # Printing a ggplot draws it, and gives no text.
    if (!nzchar(text)) return()
    if (is.data.frame(value)) {
      emit(type = "result", is_main_result = TRUE, text = text, html = repr::repr_html(value))
    } else {
      emit(type = "result", is_main_result = TRUE, text = text)
    }
  }

  # IRdisplay's functions call this, with a list of forms by their media types.
  emit_display <- function(data, metadata = NULL) {
    encode <- function(form) if (is.raw(form)) gsub("\n", "", jsonlite::base64_enc(form), fixed = TRUE) else form
    emit(type = "display", data = lapply(data, encode))
  }

  prepare <- function(request) {
    for (name in names(request$changes)) {
      value <- request$changes[[name]]
      if (is.null(value)) Sys.unsetenv(name) else do.call(Sys.setenv, structure(list(value), names = name))
    }
    if (request$reseed) {
      entropy <- file("/dev/urandom", "rb", raw = TRUE)
      on.exit(close(entropy))
      set.seed(readBin(entropy, "integer") %/% 2L)
    }
  }

  evaluate <- function(code) {
    expressions <- parse(text = gsub("\r\n", "\n", code, fixed = TRUE), keep.source = FALSE, encoding = "UTF-8")
    for (index in seq_along(expressions)) {
      outcome <- withVisible(eval(expressions[[index]], globalenv()))
      if (!outcome$visible) next
      if (index == length(expressions)) emit_value(outcome$value) else show(outcome$value)
    }
  }

  # The calls that the cell made, without the kernel's before them and the error handler's after them.
  describe_calls <- function(calls) {
    lines <- vapply(calls, function(call) deparse(call, nlines = 1), "")
    first <- max(0, which(lines == deparse(top_call)))
    if (first == 0) return(character())
    own <- utils::head(lines[-seq_len(first)], -1)
    utils::tail(own[!startsWith(own, ".handleSimpleError(")], 50)
  }

  warn_without_top_call <- function(condition) {
    if (identical(conditionCall(condition), top_call)) {
      condition$call <- NULL
      warning(condition)
      tryInvokeRestart("muffleWarning")
    }
  }

  run <- function(code) {
    calls <- list()
    remember_calls <- function(error) calls <<- sys.calls()
    report <- function(error) {
      name <- class(error)[1]
      value <- paste(conditionMessage(error), collapse = "\n")
      traceback <- paste(c(paste0(name, ": ", value), describe_calls(calls)), collapse = "\n")
      emit(type = "error", name = name, value = value, traceback = traceback)
    }
    # An interrupt that came between two cells was meant for the earlier one.
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity)
    withRestarts(
      tryCatch(
        allowInterrupts(withCallingHandlers(evaluate(code), error = remember_calls, warning = warn_without_top_call)),
        error = report,
        interrupt = function(signal) report(errorCondition("the cell was interrupted", class = "interrupt"))
      ),
      # R comes here if the cell stops with a condition that is no error.
      abort = function() report(simpleError(trimws(geterrmessage())))
    )
    tryCatch(emit_plots(), error = report)
  }

  # With no `error` option, R would exit in place of aborting the cell.
  options(device = open_device, error = expression(NULL), warn = 1, jupyter.base_display_func = emit_display)
  suspendInterrupts(repeat {
    request <- receive()
    prepare(request)
    run(request$code)
    flush(stdout())
    emit(type = "end_of_execution")
  })
})
