"""The keys of the attributes that we store. ``docs/stored-format.md`` describes their values."""

# A trial's user attributes.
FAILURE_ATTR = "optuna_mn:failure"
STOPPED_ATTR = "optuna_mn:stopped"

# A trial's system attributes. The first is Optuna's own.
HISTORY_ATTR = "retry_history"
CHECKPOINT_ATTR = "optuna_mn:checkpoint"
DIED_ATTR = "optuna_mn:died"
FIRST_ATTR = "optuna_mn:first"
GROW_TO_ATTR = "optuna_mn:grow_to"
HEARTBEAT_ATTR = "optuna_mn:heartbeat"
JUDGED_ATTR = "optuna_mn:judged"
LEARNED_ATTR = "optuna_mn:learned"
PLACEMENT_ATTR = "optuna_mn:placement"
PLAN_ATTR = "optuna_mn:plan"
REPLACED_ATTR = "optuna_mn:replaced"
RESUMED_ATTR = "optuna_mn:resumed"
SAVED_ATTR = "optuna_mn:result_of"

# A study's system attributes.
BOARD_ATTR = "optuna_mn:live"
HOME_ATTR = "optuna_mn:home"
COMMAND_ATTR = "optuna_mn:command"
READING_ATTR = "optuna_mn:reading"
RESULT_ATTR = "optuna_mn:result"
ROSTER_ATTR = "optuna_mn:jobs"
SECOND_RESULT_ATTR = "optuna_mn:second_result"
TOKEN_ATTR = "optuna_mn:id"
