from backend import *
