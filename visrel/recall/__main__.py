from data.common.flags import run_command
from visrel.recall.command import RecallOptions, score_file

run_command(score_file, RecallOptions)
