"""The sweep: a bounded search through the runs of a scenario.

From the top down, `_search` decides which runs to try, `_run` executes one, and
`_report` judges it. Within a run, `_scheduler` and `_trial` come to the choices that
`_choices` makes. `_clock` and `_threads` keep virtual time in step with real work, and
`_swallowing` and `_resources` look for the bugs that no assertion shows.
"""
