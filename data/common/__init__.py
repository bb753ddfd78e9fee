"""File, flag, threading and drawing utilities that do not depend on scenes."""
