from validation import *
