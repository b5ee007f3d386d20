"""Implicit planning, tested by activation steering: does a model choose a word before those that lead to it?"""
